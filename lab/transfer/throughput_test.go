package transfer

import (
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func BenchmarkThroughput(b *testing.B) {
	f := newTestFile(b)
	discardHandler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if n, err := io.Copy(io.Discard, r.Body); err != nil || n != f.size {
			w.WriteHeader(http.StatusBadRequest)
		}
	})
	upload := func(withLength bool) transferFunc {
		return func(b *testing.B, client *http.Client, url string) {
			resp := f.upload(b, client, url, withLength)
			resp.Body.Close()
			require.Equal(b, http.StatusOK, resp.StatusCode)
		}
	}
	download := func(b *testing.B, client *http.Client, url string) {
		resp, err := client.Get(url)
		require.NoError(b, err)
		defer resp.Body.Close()
		n, err := io.Copy(io.Discard, resp.Body)
		require.NoError(b, err)
		require.Equal(b, f.size, n)
	}
	for _, p := range protocols {
		b.Run(p.String()+"/download", func(b *testing.B) { compareThroughput(b, p.startServer(b, f), download) })
		b.Run(p.String()+"/upload-with-length", func(b *testing.B) { compareThroughput(b, p.startServer(b, discardHandler), upload(true)) })
		b.Run(p.String()+"/upload-without-length", func(b *testing.B) { compareThroughput(b, p.startServer(b, discardHandler), upload(false)) })
	}
}

// A transferFunc transfers the whole file once.
type transferFunc func(b *testing.B, client *http.Client, url string)

// compareThroughput times the clients in random order in each round, and reports the medians. The
// net/http client runs twice, and the ratio of its two rates measures the noise.
func compareThroughput(b *testing.B, s fixture, transfer transferFunc) {
	clients := []*http.Client{s.plainClient, s.idemClient, s.plainClient}
	var plainRates, idemRates, ratios, controlRatios []float64
	for b.Loop() {
		var rates [3]float64
		for _, i := range rand.Perm(len(clients)) {
			// Use a new connection, because TCP autotuning favors one that has already carried
			// data.
			clients[i].CloseIdleConnections()
			start := time.Now()
			transfer(b, clients[i], s.url)
			rates[i] = float64(*fileSizeMiB) / time.Since(start).Seconds()
		}
		plainRates, idemRates = append(plainRates, rates[0]), append(idemRates, rates[1])
		ratios, controlRatios = append(ratios, rates[1]/rates[0]), append(controlRatios, rates[2]/rates[0])
	}
	b.ReportMetric(0, "ns/op")
	for unit, values := range map[string][]float64{"plain-MiB/s": plainRates, "idem-MiB/s": idemRates, "idem/plain": ratios, "plain/plain": controlRatios} {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
	}
}
