package recipes

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	gitlab "gitlab.com/gitlab-org/api/client-go/v3"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

func newGitLabClient(token, baseURL string) (*gitlab.Client, error) {
	return gitlab.NewClient(token,
		gitlab.WithBaseURL(baseURL),
		gitlab.WithHTTPClient(idem.NewClient(idem.NoKeys())),
		gitlab.WithoutRetries(),
	)
}

// startFakeGitLab starts a server that applies every write that has no idempotency key.
func startFakeGitLab(t *testing.T, faults ...idemtest.Fault) (api *idemtest.API, url string) {
	api = idemtest.NewAPI(newJSONHandler(`{"id": 7, "iid": 1}`))
	return api, startServer(t, idemtest.Script(faults...).Handler(api)).URL
}

var newIssue = &gitlab.CreateIssueOptions{Title: new("Flaky build")}

func TestGitLabReadIsRetried(t *testing.T) {
	_, url := startFakeGitLab(t, idemtest.Status(http.StatusBadGateway), idemtest.LoseReply(), idemtest.CutBody(5))
	gl, err := newGitLabClient("token", url)
	require.NoError(t, err)

	issue, resp, err := gl.Issues.GetIssue("group/project", 1)

	require.NoError(t, err)
	assert.EqualValues(t, 7, issue.ID)
	assert.Equal(t, 4, idem.Inspect(resp.Response, nil).Attempts)
}

func TestGitLabRateLimitedWriteIsRetried(t *testing.T) {
	api, url := startFakeGitLab(t, idemtest.Status(http.StatusTooManyRequests))
	gl, err := newGitLabClient("token", url)
	require.NoError(t, err)

	_, _, err = gl.Issues.CreateIssue("group/project", newIssue)

	require.NoError(t, err)
	assert.Equal(t, 1, api.Effects())
}

func TestGitLabIndeterminateWriteIsNotRetried(t *testing.T) {
	api, url := startFakeGitLab(t, idemtest.StatusAfterEffect(http.StatusBadGateway))
	gl, err := newGitLabClient("token", url)
	require.NoError(t, err)

	_, resp, err := gl.Issues.CreateIssue("group/project", newIssue)
	report := idem.Inspect(nil, err)
	if resp != nil {
		report = idem.Inspect(resp.Response, err)
	}

	require.Error(t, err)
	assert.Equal(t, idem.Report{Attempts: 1, Outcome: idem.Unknown}, summarizeReport(report))
	assert.Equal(t, 1, api.Effects())
}

// This duplicate is the reason that newGitLabClient disables the SDK's retries.
func TestGitLabSDKRetriesDuplicateWrite(t *testing.T) {
	api, url := startFakeGitLab(t, idemtest.StatusAfterEffect(http.StatusBadGateway))
	gl, err := gitlab.NewClient("token", gitlab.WithBaseURL(url), gitlab.WithHTTPClient(idem.NewClient(idem.NoKeys())))
	require.NoError(t, err)

	_, _, err = gl.Issues.CreateIssue("group/project", newIssue)

	require.NoError(t, err)
	assert.Equal(t, 2, api.Effects())
}

// With SDK retries enabled, a server that honors keys deduplicates a write only if it has an
// operation name.
func TestGitLabSDKRetriesRequireOperationName(t *testing.T) {
	for name, c := range map[string]struct {
		option  idem.Option
		effects int
	}{"unnamed": {effects: 2}, "named": {idem.WithOperation("report", "build-1"), 1}} {
		t.Run(name, func(t *testing.T) {
			api, url := startFakeGitLab(t, idemtest.StatusAfterEffect(http.StatusBadGateway))
			client := idem.NewClient(idem.KeysHonoredBy(url), idem.WithMaxAttempts(1))
			gl, err := gitlab.NewClient("token", gitlab.WithBaseURL(url), gitlab.WithHTTPClient(client))
			require.NoError(t, err)

			_, _, err = gl.Issues.CreateIssue("group/project", newIssue, gitlab.WithContext(idem.NewContext(t.Context(), c.option)))

			require.NoError(t, err)
			assert.Equal(t, c.effects, api.Effects())
		})
	}
}
