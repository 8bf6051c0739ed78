package property_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"time"
)

// An eventLog is what the servers saw and what the calls returned, for the output of a failed test.
type eventLog struct {
	start time.Time

	mu   sync.Mutex
	text strings.Builder
}

func (l *eventLog) printf(format string, args ...any) {
	l.mu.Lock()
	defer l.mu.Unlock()
	fmt.Fprintf(&l.text, "%12v %s\n", time.Since(l.start).Round(time.Millisecond), fmt.Sprintf(format, args...))
}

func (l *eventLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func formatHeaders(h http.Header, names ...string) string {
	var text strings.Builder
	for _, name := range names {
		if value := h.Get(name); value != "" {
			fmt.Fprintf(&text, " [%s: %s]", name, value)
		}
	}
	return text.String()
}
