package perf

import (
	"flag"
	"fmt"
	"image/color"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
)

var plotFile = flag.String("plot", "", "run every load scenario with every library, and draw the fragile one into this `file`")

func TestPeersInLoadScenarios(t *testing.T) {
	if *plotFile == "" {
		t.Skip("needs -plot")
	}
	for _, r := range slices.Concat(loadRows, isolationRows) {
		var results []statistics
		for _, lib := range loadLibraries {
			f := r.scenario.run(t, lib, 0)
			fmt.Printf("%-34v %-22s %v\n", r, lib.name, f)
			results = append(results, f)
		}
		if r.String() == "fragile/200" {
			require.NoError(t, draw(r.scenario, results))
		}
	}
}

// colors are safe for color-blind readers (Okabe and Ito).
var colors = []color.RGBA{{0, 114, 178, 255}, {230, 159, 0, 255}, {213, 94, 0, 255}, {204, 121, 167, 255}, {0, 158, 115, 255}}

func draw(s scenario, results []statistics) error {
	p := plot.New()
	p.Title.Text = "200 processes, 200 calls a second in all, and a fragile server that is down from 5 s to 10 s"
	p.X.Label.Text, p.Y.Label.Text = "seconds", "requests a second"
	p.Title.Padding, p.Legend.Padding, p.Legend.XOffs, p.Legend.YOffs = 10, 4, -10, 105
	p.X.Tick.Marker, p.Y.Tick.Marker = every(10), every(300)

	for i, f := range results {
		points := make(plotter.XYs, int(s.duration.Seconds()))
		for second := range points {
			points[second] = plotter.XY{X: float64(second) + 0.5, Y: float64(f.load[second])}
		}
		line, err := plotter.NewLine(points)
		if err != nil {
			return err
		}
		if line.Color, line.Width = colors[i], vg.Points(1.5); i == 0 {
			line.Width = vg.Points(3)
		}
		p.Add(line)
		p.Legend.Add(fmt.Sprintf("%s: %.1f%% of calls lost", loadLibraries[i].name, 100*f.lost), line)
	}
	capacity := plotter.NewFunction(func(float64) float64 { return 1.5 * s.rate })
	capacity.Dashes = []vg.Length{4, 4}
	p.Add(capacity)
	p.Legend.Add("the server's capacity", capacity)
	p.X.Min, p.X.Max, p.Y.Min, p.Y.Max = 0, s.duration.Seconds(), 0, p.Y.Max*1.1
	return p.Save(9*vg.Inch, 4.8*vg.Inch, *plotFile)
}

func every(step int) plot.TickerFunc {
	return func(_, most float64) (ticks []plot.Tick) {
		for at := 0; float64(at) <= most; at += step {
			ticks = append(ticks, plot.Tick{Value: float64(at), Label: fmt.Sprint(at)})
		}
		return ticks
	}
}
