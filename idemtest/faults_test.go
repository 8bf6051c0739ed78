package idemtest_test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func TestChargeIsAppliedOnceAfterLostResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := idemtest.NewAPI(nil)
		transport := idemtest.InMemory(t, idemtest.Script(idemtest.LoseReply()).Handler(api))
		client := idem.NewClient(idem.KeysHonoredBy("api.example.com"), idem.WithBase(transport))

		resp, err := client.Post("https://api.example.com/charges", "application/json", strings.NewReader(`{"amount": 42}`))
		require.NoError(t, err)
		defer resp.Body.Close()

		assert.Equal(t, 2, idem.Inspect(resp, err).Attempts)
		assert.Equal(t, 1, api.Effects())
	})
}

// postAndSummarize sends a POST without retries. It returns the concatenated status code, Retry-After,
// Idempotent-Replayed and body, with "error" for a failed request or read.
func postAndSummarize(roundTripper http.RoundTripper, key, body string) string {
	req, _ := http.NewRequest(http.MethodPost, "http://api.test", strings.NewReader(body))
	req.Header.Set("Idempotency-Key", key)
	resp, err := (&http.Client{Transport: roundTripper, Timeout: time.Minute}).Do(req)
	if err != nil {
		return "error"
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		text = append(text, " error"...)
	}
	return resp.Status[:4] + resp.Header.Get("Retry-After") + resp.Header.Get("Idempotent-Replayed") + string(text)
}

func TestHandlerAndTransportInjectEquivalentFaults(t *testing.T) {
	for name, c := range map[string]struct {
		fault            idemtest.Fault
		expected         string
		expectedEffects  int
		expectedDuration time.Duration
	}{
		"pass":                     {idemtest.Pass(), `201 {"id":1}`, 1, 0},
		"refuse connection":        {idemtest.Refuse(), "error", 0, 0},
		"lose request":             {idemtest.LoseRequest(), "error", 0, 0},
		"lose response":            {idemtest.LoseReply(), "error", 1, 0},
		"short stall":              {idemtest.Stall(time.Second), `201 {"id":1}`, 1, time.Second},
		"long stall":               {idemtest.Stall(time.Hour), "error", 1, time.Minute},
		"truncate upload":          {idemtest.CutUpload(2), "error", 0, 0},
		"stall upload":             {idemtest.StallUpload(2, time.Second), "error", 0, time.Second},
		"reject upload":            {idemtest.RefuseUpload(403), "403 Forbidden", 0, 0},
		"truncate body":            {idemtest.CutBody(3), `201 {"i error`, 1, 0},
		"limit equals body length": {idemtest.CutBody(8), `201 {"id":1}`, 1, 0},
		"stall body":               {idemtest.StallBody(3), `201 {"i error`, 1, time.Minute},
		"status":                   {idemtest.Status(429).WithHeader("retry-after", "5"), "429 5Too Many Requests", 0, 0},
		"status after effect":      {idemtest.StatusAfterEffect(502), "502 Bad Gateway", 1, 0},
	} {
		for _, injectAtServer := range []bool{true, false} {
			synctest.Test(t, func(t *testing.T) {
				api, faults, start := idemtest.NewAPI(nil), idemtest.Script(c.fault), time.Now()
				roundTripper := faults.Transport(idemtest.InMemory(t, api))
				if injectAtServer {
					roundTripper = idemtest.InMemory(t, faults.Handler(api))
				}
				assert.Equal(t, c.expected, postAndSummarize(roundTripper, "key", "body"), name)
				assert.Equal(t, c.expectedEffects, api.Effects(), name)
				assert.Equal(t, c.expectedDuration, time.Since(start), name)
				assert.Equal(t, 1, faults.Requests(), name)
			})
		}
	}
}

func TestRandomIsDeterministicForSeed(t *testing.T) {
	collectStatusClasses := func(seed uint64) (statusClasses string) {
		roundTripper := idemtest.Random(seed, 0.3, idemtest.Status(500), idemtest.Status(429)).Transport(idemtest.Always(idemtest.Status(200)).Transport(nil))
		for range 1000 {
			statusClasses += postAndSummarize(roundTripper, "", "")[:1]
		}
		return statusClasses
	}
	first := collectStatusClasses(1)
	assert.Equal(t, first, collectStatusClasses(1))
	assert.NotEqual(t, first, collectStatusClasses(2))
	assert.InDelta(t, 700, strings.Count(first, "2"), 50)
	assert.Panics(t, func() { idemtest.Random(1, 30, idemtest.Pass()) })
}

func TestAPIDeduplicatesByKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := idemtest.NewAPI(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(time.Second)
			if body, _ := io.ReadAll(r.Body); string(body) == "invalid" {
				w.WriteHeader(http.StatusBadRequest)
			}
		}))
		roundTripper := idemtest.InMemory(t, api)
		assert.Equal(t, "400 ", postAndSummarize(roundTripper, "a", "invalid"))
		go postAndSummarize(roundTripper, "a", "valid")
		synctest.Wait()
		assert.Regexp(t, "^409 1", postAndSummarize(roundTripper, "a", "valid"))
		time.Sleep(2 * time.Second)
		assert.Equal(t, "200 true", postAndSummarize(roundTripper, `"a"`, "valid"))
		assert.Regexp(t, "^422", postAndSummarize(roundTripper, "a", "other"))
		postAndSummarize(roundTripper, "", "valid")
		postAndSummarize(roundTripper, "", "valid")
		assert.Equal(t, 3, api.Effects())
	})
}
