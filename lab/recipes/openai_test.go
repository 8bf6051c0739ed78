package recipes

import (
	"context"
	"encoding/json/v2"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// stopOnSpentQuota ends a call at the one 429 that waiting does not resolve.
func stopOnSpentQuota(a idem.Attempt) (idem.Decision, error) {
	var body struct {
		Error struct {
			Code string `json:"code"`
		} `json:"error"`
	}
	isRateLimited := a.Err == nil && a.Response.StatusCode == http.StatusTooManyRequests
	if isRateLimited && json.UnmarshalRead(a.Response.Body, &body) == nil && body.Error.Code == "insufficient_quota" {
		return idem.StopDeclined, nil
	}
	return idem.NoOpinion, nil
}

func newOpenAIClient(baseURL, apiKey string, opts ...idem.Option) openai.Client {
	httpClient := idem.NewClient(idem.NoKeys(), append(opts, idem.WithRetryRule(stopOnSpentQuota))...)
	return openai.NewClient(option.WithHTTPClient(httpClient), option.WithMaxRetries(0),
		option.WithBaseURL(baseURL), option.WithAPIKey(apiKey))
}

// newBatchContext returns the context for the completions of a batch. OpenAI limits each model separately.
func newBatchContext(ctx context.Context, model string) context.Context {
	return idem.NewContext(ctx, idem.WithSafeToRepeat(), idem.WithThrottleKey(model))
}

const chatModel = "test-model"

func completeChat(ctx context.Context, client *openai.Client, prompt string) (string, error) {
	completion, err := client.Chat.Completions.New(ctx, openai.ChatCompletionNewParams{
		Model:    chatModel,
		Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage(prompt)},
	})
	if err != nil {
		return "", err
	}
	return completion.Choices[0].Message.Content, nil
}

// A fakeOpenAI returns each prompt, which is an index, as its completion. Within the rate limit, the
// first requests for every 5th prompt get two 500s, and those for every 7th get two 529s.
type fakeOpenAI struct {
	limiter *rate.Limiter

	mu            sync.Mutex
	requestCounts map[int]int // by index
	statusCounts  map[int]int
}

func (f *fakeOpenAI) selectStatus(index int) (status int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	defer func() { f.statusCounts[status]++ }()
	if !f.limiter.Allow() {
		return http.StatusTooManyRequests
	}
	f.requestCounts[index]++
	switch isEarly := f.requestCounts[index] <= 2; {
	case isEarly && index%5 == 0:
		return http.StatusInternalServerError
	case isEarly && index%7 == 0:
		return 529
	}
	return http.StatusOK
}

func (f *fakeOpenAI) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var request struct {
		Messages [1]struct {
			Index int `json:"content,string"`
		} `json:"messages"`
	}
	if err := json.UnmarshalRead(r.Body, &request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	index := request.Messages[0].Index
	status := f.selectStatus(index)
	body := `{"error": {"message": "try again"}}`
	switch status {
	case http.StatusOK:
		time.Sleep(300 * time.Millisecond)
		body = fmt.Sprintf(`{"choices": [{"message": {"content": "%d"}}]}`, index)
	case http.StatusTooManyRequests:
		w.Header().Set("X-Ratelimit-Remaining-Requests", "0")
		w.Header().Set("X-Ratelimit-Reset-Requests", "1s")
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write([]byte(body))
}

func TestOpenAIBatchLosesNoCall(t *testing.T) {
	const promptCount, workerCount, requestsPerSecond = 400, 40, 10
	synctest.Test(t, func(t *testing.T) {
		api := &fakeOpenAI{limiter: rate.NewLimiter(requestsPerSecond, requestsPerSecond), requestCounts: map[int]int{}, statusCounts: map[int]int{}}
		client := newOpenAIClient("https://llm.example.com/v1", "test-key", idem.WithBase(idemtest.InMemory(t, api)))
		ctx := newBatchContext(t.Context(), chatModel)

		var workers sync.WaitGroup
		for first := range workerCount {
			workers.Go(func() {
				for index := first; index < promptCount; index += workerCount {
					text, err := completeChat(ctx, &client, strconv.Itoa(index))
					if assert.NoError(t, err) {
						assert.Equal(t, strconv.Itoa(index), text)
					}
				}
			})
		}
		workers.Wait()

		assert.Equal(t, promptCount, api.statusCounts[http.StatusOK])
		for _, status := range []int{http.StatusTooManyRequests, http.StatusInternalServerError, 529} {
			assert.Positive(t, api.statusCounts[status], status)
		}
	})
}

func TestOpenAISpentQuotaIsNotRetried(t *testing.T) {
	faults := idemtest.Script()
	server := startServer(t, faults.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"error": {"type": "insufficient_quota", "code": "insufficient_quota"}}`, http.StatusTooManyRequests)
	})))
	client := newOpenAIClient(server.URL, "test-key", idem.WithMaxAttempts(2))

	_, err := completeChat(newBatchContext(t.Context(), chatModel), &client, "1")

	var apiErr *openai.Error
	require.ErrorAs(t, err, &apiErr)
	assert.Equal(t, "insufficient_quota", apiErr.Code)
	assert.Equal(t, 1, faults.Requests())
}

func TestOpenAIServerErrorIsRetriedOnlyInBatchContext(t *testing.T) {
	serverError := idemtest.StatusAfterEffect(http.StatusInternalServerError)
	faults := idemtest.Script(serverError, serverError, idemtest.LoseReply())
	client := newOpenAIClient(startServer(t, faults.Handler(newJSONHandler(`{"choices": [{"message": {"content": "done"}}]}`))).URL, "test-key", shortBackoff)

	_, err := completeChat(t.Context(), &client, "1")
	require.Error(t, err)
	assert.Equal(t, 1, faults.Requests())

	text, err := completeChat(newBatchContext(t.Context(), chatModel), &client, "1")
	require.NoError(t, err)
	assert.Equal(t, "done", text)
}
