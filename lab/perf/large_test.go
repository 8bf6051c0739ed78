package perf

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
)

// BenchmarkLargeBodies reports the time that idem adds to a call with a large body, as a
// percentage of the time of a plain http.Client on the same http.Transport. "control" is
// a second plain client, so its distance from zero shows the measurement error.
func BenchmarkLargeBodies(b *testing.B) {
	const etagHeader = "Etag: \"1\"\r\n"
	newFixedResponder := func(header string) responder {
		data := encodeResponse(header, make([]byte, 3_000_000))
		return func(bool) ([]byte, bool) { return data, false }
	}
	// Untouched pages all map to one zero page, which would make the body fit in the CPU cache.
	requestBody := make([]byte, 30_000_000)
	for i := range requestBody {
		requestBody[i] = byte(i)
	}

	for _, scenario := range []struct {
		workload workload
		respond  responder
	}{
		{workload{name: "POST30M", method: http.MethodPost, body: requestBody}, respondOK},
		{workload{name: "GET3M-etag", method: http.MethodGet}, newFixedResponder(etagHeader)},
		{workload{name: "GET3M-etag-ranges", method: http.MethodGet}, newFixedResponder(etagHeader + "Accept-Ranges: bytes\r\n")},
		{workload{name: "GET3M-no-validator", method: http.MethodGet}, newFixedResponder("")},
	} {
		b.Run("pipe/"+scenario.workload.name, func(b *testing.B) {
			reportRelativeOverhead(b, scenario.workload, newPipeTransport(b, scenario.respond))
		})
		b.Run("loopback/"+scenario.workload.name, func(b *testing.B) {
			reportRelativeOverhead(b, scenario.workload, newLoopbackTransport(b, scenario.respond))
		})
	}
}

func reportRelativeOverhead(b *testing.B, w workload, base *http.Transport) {
	var calls []func()
	for _, lib := range []library{plainClient, plainClient, libraries[0]} {
		client := lib.newClient(base)
		call := func() { require.NoError(b, w.run(client, apiURL)) }
		call() // opens the connection
		calls = append(calls, call)
	}

	durations := measureRounds(b, 1, calls)
	plain := durations[0]
	b.ReportMetric(computeMedian(len(plain), func(round int) float64 { return plain[round] }), "plain-total-ns")
	for i, name := range []string{"control", "idem"} {
		ratio := computeMedian(len(plain), func(round int) float64 { return durations[i+1][round] / plain[round] })
		b.ReportMetric(100*(ratio-1), name+"-added-%")
	}
}
