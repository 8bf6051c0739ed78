package relay

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func FuzzFormatError(f *testing.F) {
	f.Add("\x00\xff" + strings.Repeat("é", 600))
	f.Fuzz(func(t *testing.T, value string) {
		text := formatError(errors.New(value))
		require.True(t, utf8.ValidString(text))
		require.NotContains(t, text, "\x00")
		require.LessOrEqual(t, utf8.RuneCountInString(text), maxErrorRunes)
	})
}

func TestOneSlowPollDoesNotDelayTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		polls := pollSchedule{minInterval: time.Second}
		measureDelayAfter := func(pollDuration time.Duration) time.Duration {
			start := time.Now()
			time.Sleep(pollDuration)
			polls.recordPoll(start)
			for !polls.isDue() {
				time.Sleep(time.Millisecond)
			}
			return time.Since(start) - pollDuration
		}
		assert.Equal(t, 999*time.Millisecond, measureDelayAfter(time.Millisecond))
		assert.Zero(t, measureDelayAfter(20*time.Second), "a migration had the table locked")
		assert.Equal(t, 999*time.Millisecond, measureDelayAfter(time.Millisecond))

		measureDelayAfter(time.Second)
		assert.Equal(t, 9*time.Second, measureDelayAfter(time.Second), "every poll is slow")
	})
}

func TestSchema2RelaySkipsNamedQueuesAndDelayedCalls(t *testing.T) {
	for _, parts := range []RouteParts{
		{Receiver: "http://a", URL: "http://a/b", Queue: "web hooks"},
		{Receiver: "http://a", URL: "http://a/b", IsDelayed: true},
		{Receiver: "topic:a b", Handler: "f", IsDelayed: true},
	} {
		route := NewRoute(parts)
		// That relay leases a route only if this is empty or registered, and no registered name has a tab.
		_, schema2Handler, _ := strings.Cut(string(route), "\n")
		assert.Contains(t, schema2Handler, "\t")

		key, queue := route.parse()
		assert.Equal(t, destinationKey{parts.Receiver, parts.Handler}, key)
		assert.Equal(t, parts.Queue, queue)
	}
}
