package recipes

import (
	"encoding/json/v2"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func classifyLLMError(a idem.Attempt) (idem.Decision, error) {
	var body struct {
		Error struct {
			Type    string `json:"type"`
			Details struct {
				Code string `json:"error_code"`
			} `json:"details"`
		} `json:"error"`
	}
	switch {
	case a.Err != nil, a.Response.StatusCode < 400, json.UnmarshalRead(a.Response.Body, &body) != nil:
	case body.Error.Type == "overloaded_error": // 529
		return idem.RetryNotApplied, nil
	case body.Error.Details.Code == "enforced_spend_limit_reached": // 429
		return idem.StopDeclined, nil
	}
	return idem.NoOpinion, nil
}

func newLLMClient(opts ...idem.Option) *http.Client {
	opts = append(opts, idem.WithRetryRule(classifyLLMError), idem.WithIdleTimeout(time.Minute))
	return idem.NewClient(idem.NoKeys(), opts...)
}

// A fakeModel streams three events, each after eventInterval. The text differs for every request.
type fakeModel struct {
	eventInterval time.Duration
	firstResponse http.HandlerFunc // if non-nil, handles the first request
	requestCount  atomic.Int64
}

func formatEvent(completionID int64) string {
	return fmt.Sprintf("data: {\"text\": \"completion %d\"}\n\n", completionID)
}

func (m *fakeModel) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	completionID := m.requestCount.Add(1)
	if completionID == 1 && m.firstResponse != nil {
		m.firstResponse(w, r)
		return
	}
	w.Header().Set("Content-Type", "text/event-stream")
	for range 3 {
		_ = http.NewResponseController(w).Flush()
		time.Sleep(m.eventInterval)
		_, _ = io.WriteString(w, formatEvent(completionID))
	}
}

// requestCompletion returns the response body, which is partial if the error is non-nil.
func (m *fakeModel) requestCompletion(t *testing.T, fault idemtest.Fault, opts ...idem.Option) (string, idem.Report, error) {
	client := newLLMClient(append(opts, idem.WithBase(idemtest.InMemory(t, idemtest.Script(fault).Handler(m))))...)
	resp, err := client.Post("https://llm.example.com/v1/messages", "application/json", strings.NewReader(`{"stream": true}`))
	require.NoError(t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return string(text), idem.Inspect(resp, err), err
}

func TestLLMErrorResponses(t *testing.T) {
	for name, c := range map[string]struct {
		status   int
		body     string
		attempts int
		outcome  idem.Outcome
	}{
		"overloaded":      {529, `{"error": {"type": "overloaded_error"}}`, 2, idem.Applied},
		"rate limit":      {429, `{"error": {"type": "rate_limit_error"}}`, 2, idem.Applied},
		"quota exhausted": {429, `{"error": {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}}`, 1, idem.NotApplied},
		"server error":    {500, `{"error": {"type": "api_error"}}`, 1, idem.Unknown},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := &fakeModel{firstResponse: func(w http.ResponseWriter, _ *http.Request) { http.Error(w, c.body, c.status) }}

				text, report, err := m.requestCompletion(t, idemtest.Pass())

				require.NoError(t, err)
				assert.Equal(t, idem.Report{Attempts: c.attempts, Outcome: c.outcome}, summarizeReport(report))
				assert.Equal(t, c.attempts == 1, strings.Contains(text, c.body), "the caller gets the error's body")
			})
		})
	}
}

func TestLLMSlowStreamDoesNotTimeOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		text, _, err := (&fakeModel{eventInterval: 50 * time.Second}).requestCompletion(t, idemtest.Pass())

		require.NoError(t, err)
		assert.Equal(t, strings.Repeat(formatEvent(1), 3), text)
	})
}

func TestLLMStreamFails(t *testing.T) {
	firstEventSize, safeToRepeat := int64(len(formatEvent(1))), idem.WithSafeToRepeat()
	for name, c := range map[string]struct {
		fault    idemtest.Fault
		option   idem.Option
		text     string
		attempts int
		timeout  bool
	}{
		"lost response, safe to repeat":                   {idemtest.LoseReply(), safeToRepeat, strings.Repeat(formatEvent(2), 3), 2, false},
		"truncated before the first byte":                 {idemtest.CutBody(0), idem.Option{}, "", 1, false},
		"truncated before the first byte, safe to repeat": {idemtest.CutBody(0), safeToRepeat, strings.Repeat(formatEvent(2), 3), 2, false},
		"stalled before the first byte":                   {idemtest.StallBody(0), idem.Option{}, "", 1, true},
		"stalled before the first byte, safe to repeat":   {idemtest.StallBody(0), safeToRepeat, strings.Repeat(formatEvent(2), 3), 2, false},
		"truncated after one event, safe to repeat":       {idemtest.CutBody(firstEventSize), safeToRepeat, formatEvent(1), 1, false},
		"stalled after one event, safe to repeat":         {idemtest.StallBody(firstEventSize), safeToRepeat, formatEvent(1), 1, true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				text, report, err := new(fakeModel).requestCompletion(t, c.fault, c.option)

				assert.Equal(t, c.text, text)
				assert.Equal(t, c.attempts, report.Attempts)
				assert.Equal(t, c.attempts == 1, err != nil, err)
				if c.timeout {
					var cause net.Error
					require.ErrorAs(t, err, &cause)
					assert.True(t, cause.Timeout())
					assert.InDelta(t, 65, report.Took.Seconds(), 5)
				}
			})
		})
	}
}
