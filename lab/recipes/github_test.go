package recipes

import (
	"context"
	"net/http"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-github/v93/github"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func newGitHubClient(baseURL, token string, opts ...idem.Option) (*github.Client, error) {
	httpClient := idem.NewClient(idem.NoKeys(), append(opts, idem.WithMaxWait(65*time.Minute))...)
	return github.NewClient(github.WithHTTPClient(httpClient), github.WithDisableRateLimitCheck(),
		github.WithURLs(&baseURL, &baseURL), github.WithAuthToken(token))
}

const gitHubURL = "https://github.example.com/"

// A fakeGitHub allows quota requests in each hour, and reports that primary rate limit as GitHub does.
type fakeGitHub struct {
	quota int

	mu             sync.Mutex
	resetTime      time.Time
	remainingCount int
}

func (f *fakeGitHub) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !time.Now().Before(f.resetTime) {
		f.resetTime, f.remainingCount = time.Now().Truncate(time.Hour).Add(time.Hour), f.quota
	}
	f.remainingCount--
	w.Header().Set("X-Ratelimit-Remaining", strconv.Itoa(max(f.remainingCount, 0)))
	w.Header().Set("X-Ratelimit-Reset", strconv.FormatInt(f.resetTime.Unix(), 10))
	if f.remainingCount < 0 {
		http.Error(w, `{"message": "API rate limit exceeded"}`, http.StatusForbidden)
		return
	}
	newJSONHandler(`{"id": 7}`).ServeHTTP(w, r)
}

func TestGitHubCallsWaitForPrimaryRateLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		counter, start := idemtest.Script(), time.Now()
		gh, err := newGitHubClient(gitHubURL, "token", idem.WithBase(idemtest.InMemory(t, counter.Handler(&fakeGitHub{quota: 10}))))
		require.NoError(t, err)

		for range 25 {
			_, _, err := gh.Issues.Get(t.Context(), "owner", "repo", 1)
			require.NoError(t, err)
		}

		assert.Equal(t, 27, counter.Requests(), "one rejection for each reset")
		assert.InDelta(t, 120, time.Since(start).Minutes(), 1)
	})
}

func TestGitHubSecondaryRateLimitIsRetriedAndServerErrorIsNot(t *testing.T) {
	api := idemtest.NewAPI(newJSONHandler(`{"id": 7}`))
	faults := idemtest.Script(idemtest.Status(http.StatusForbidden).WithHeader("Retry-After", "0"), idemtest.StatusAfterEffect(http.StatusBadGateway))
	gh, err := newGitHubClient(startServer(t, faults.Handler(api)).URL, "token")
	require.NoError(t, err)

	_, resp, err := gh.Issues.AddLabelsToIssue(t.Context(), "owner", "repo", 1, []string{"bug"})

	require.Error(t, err)
	assert.Equal(t, idem.Report{Attempts: 2, Outcome: idem.Unknown}, summarizeReport(idem.Inspect(resp.Response, nil)))
	assert.Equal(t, 1, api.Effects())
}

// This is the reason that newGitHubClient disables the SDK's check: its error never reaches idem.
func TestGitHubSDKCheckFailsCallUnsent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		httpClient := idem.NewClient(idem.NoKeys(), idem.WithMaxWait(65*time.Minute), idem.WithBase(idemtest.InMemory(t, &fakeGitHub{quota: 1})))
		gh, err := github.NewClient(github.WithHTTPClient(httpClient), github.WithURLs(new(gitHubURL), new(gitHubURL)))
		require.NoError(t, err)

		_, _, err = gh.Issues.Get(t.Context(), "owner", "repo", 1)
		require.NoError(t, err)
		_, _, err = gh.Issues.Get(t.Context(), "owner", "repo", 1)

		var limitErr *github.RateLimitError
		require.ErrorAs(t, err, &limitErr)
	})
}

func TestGitHubSDKSleepDoublesAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		counter := idemtest.Script()
		gh, err := newGitHubClient(gitHubURL, "token", idem.WithBase(idemtest.InMemory(t, counter.Handler(&fakeGitHub{quota: 0}))))
		require.NoError(t, err)
		countRequests := func(ctx context.Context) int {
			before := counter.Requests()
			_, _, err := gh.Issues.Get(ctx, "owner", "repo", 1)
			var limitErr *github.RateLimitError
			require.ErrorAs(t, err, &limitErr)
			return counter.Requests() - before
		}

		assert.Equal(t, 2, countRequests(t.Context()))
		assert.Equal(t, 4, countRequests(context.WithValue(t.Context(), github.SleepUntilPrimaryRateLimitResetWhenRateLimited, true)))
	})
}
