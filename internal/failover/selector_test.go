package failover

import (
	"net/http"
	"net/url"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/classify"
	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/internal/upstream"
)

var a, b, c = origin.Origin{Scheme: "https", Host: "a"}, origin.Origin{Scheme: "https", Host: "b"}, origin.Origin{Scheme: "https", Host: "c"}

func newSelector(t *testing.T, table *upstream.Table, forbiddenHost string) *Selector {
	t.Helper()
	groups, err := NewGroups([]Group{{Fallbacks, []origin.Origin{a, {Scheme: "http", Host: "plaintext"}, b, c}}})
	require.NoError(t, err)
	return groups.NewSelector(&url.URL{Scheme: "https", Host: "a"}, table, func(u *url.URL) bool { return u.Host != forbiddenHost })
}

// failAttempts returns the hosts of count attempts that all fail.
func failAttempts(s *Selector, count int, retryAfter time.Duration) (hosts string) {
	for range count {
		u, _ := s.Next(true)
		s.CandidateAt(u).RecordSend()
		s.CandidateAt(u).RecordResult(true, retryAfter)
		hosts += u.Host
	}
	return hosts
}

func TestRedirectToAFailedOriginSendsTheNextAttemptThere(t *testing.T) {
	s := newSelector(t, upstream.NewTable(upstream.Config{}), "")
	hosts := failAttempts(s, 1, 0)
	for range 3 {
		follower, _ := s.Next(true)
		require.True(t, s.CandidateAt(follower).RedirectsToFailed(&url.URL{Scheme: "https", Host: "a"}))
		hosts += follower.Host + failAttempts(s, 1, 0)
	}
	assert.Equal(t, "abacaba", hosts)
}

func TestSelectorOrder(t *testing.T) {
	table := upstream.NewTable(upstream.Config{})
	assert.Equal(t, "abcabc", failAttempts(newSelector(t, table, ""), 6, 0))
	assert.Equal(t, "acac", failAttempts(newSelector(t, table, "b"), 4, 0))

	delayed := newSelector(t, table, "")
	assert.Equal(t, "abccb", failAttempts(delayed, 1, time.Hour)+failAttempts(delayed, 4, 0))

	pinned := newSelector(t, table, "")
	pinned.Prefer(&url.URL{Scheme: "https", Host: "b"}, true)
	assert.Equal(t, "bbb", failAttempts(pinned, 3, 0))
}

func TestSelectorAvoidsAFailingOriginUntilAProbeIsDue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := upstream.NewTable(upstream.Config{})
		permit, _ := table.TryAcquire(new(upstream.RouteOf(&http.Request{URL: &url.URL{Scheme: "https", Host: "a"}})), "")
		permit.Record(upstream.Result{Health: classify.HealthUnreachable})
		assert.Equal(t, "b", failAttempts(newSelector(t, table, ""), 1, 0))
		time.Sleep(time.Second)
		u, isProbe := newSelector(t, table, "").Next(false)
		assert.Equal(t, "b", u.Host, "a call that could not fail over afterwards")
		assert.False(t, isProbe)
		assert.Equal(t, "a", failAttempts(newSelector(t, table, ""), 1, 0))
		assert.Equal(t, "b", failAttempts(newSelector(t, table, ""), 1, 0))
	})
}

func TestGroups(t *testing.T) {
	groups, err := NewGroups([]Group{{Fallbacks, []origin.Origin{a, b}}})
	require.NoError(t, err)
	assert.Equal(t, []Relation{Replicas, Fallbacks, Unrelated}, []Relation{groups.Between(c, c), groups.Between(a, b), groups.Between(a, c)})
	_, err = NewGroups([]Group{{Fallbacks, []origin.Origin{a, b}}, {Replicas, []origin.Origin{b, c}}})
	require.ErrorContains(t, err, "two groups")
}

func TestCallThatIsBlockedAtTheRedirectTargetFailsOver(t *testing.T) {
	s := newSelector(t, upstream.NewTable(upstream.Config{}), "")
	failAttempts(s, 1, 0)
	follower, _ := s.Next(true)
	require.True(t, s.CandidateAt(follower).RedirectsToFailed(&url.URL{Scheme: "https", Host: "a"}))
	leader, _ := s.Next(true)
	require.Equal(t, "a", leader.Host)

	require.True(t, s.ShouldFailOver(true))

	next, _ := s.Next(true)
	assert.Equal(t, "c", next.Host)
}
