//go:build linux

package proxies

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/idemhttp/idem/keys"
)

// A faultMode selects the backend's behavior on the first attempt of an operation.
type faultMode string

const (
	noFault                faultMode = "none"                // commit and respond 201
	faultDecline           faultMode = "decline"             // respond 402 to every attempt
	faultCloseBeforeCommit faultMode = "close-before-commit" // close the connection without committing
	faultCloseAfterCommit  faultMode = "close-after-commit"  // commit, then close the connection
	faultStall             faultMode = "stall"               // commit, then send nothing until the proxy times out
	faultCrash             faultMode = "crash"               // commit, then terminate with SIGKILL
)

// A ledgerEntry is one line of the ledger file, and records one effect.
type ledgerEntry struct {
	operation string
	key       string
	body      string
}

const entryFormat = "%q %q %q\n"

func readLedger(path string) ([]ledgerEntry, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var entries []ledgerEntry
	for line := range strings.Lines(string(text)) {
		if !strings.HasSuffix(line, "\n") {
			break // a partially written line
		}
		var e ledgerEntry
		if _, err := fmt.Sscanf(line, entryFormat, &e.operation, &e.key, &e.body); err != nil {
			return nil, fmt.Errorf("ledger line %q: %w", line, err)
		}
		entries = append(entries, e)
	}
	return entries, nil
}

// A backend applies each request that has no idempotency key or a new one. It records the effect
// and its key in a single file append, so they are atomic across a kill.
type backend struct {
	dir          string
	mu           sync.Mutex
	ledger       *os.File
	receiptByKey map[string]string
}

// serveBackend is the main function of a backend process.
func serveBackend(dir string) error {
	ledger, err := os.OpenFile(ledgerPath(dir), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	entries, err := readLedger(ledgerPath(dir))
	if err != nil {
		return err
	}
	b := &backend{dir: dir, ledger: ledger, receiptByKey: map[string]string{}}
	for _, e := range entries {
		b.receiptByKey[e.key] = e.operation
	}
	_ = os.Remove(socketPath(dir)) // a previous process may have left a stale socket
	listener, err := net.Listen("unix", socketPath(dir))
	if err != nil {
		return err
	}
	return http.Serve(listener, b)
}

func (b *backend) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodGet {
		return // a health check
	}
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	e := ledgerEntry{operation: r.URL.Query().Get("operation"), key: r.Header.Get(keys.DefaultHeader), body: string(body)}
	f, receipt := b.apply(e, faultMode(r.URL.Query().Get("fault")))
	switch f {
	case faultDecline:
		w.WriteHeader(http.StatusPaymentRequired)
	case faultCloseBeforeCommit, faultCloseAfterCommit:
		panic(http.ErrAbortHandler)
	case faultStall:
		<-r.Context().Done()
		panic(http.ErrAbortHandler)
	default:
		w.WriteHeader(http.StatusCreated)
		_, _ = io.WriteString(w, receipt)
	}
}

// apply commits e unless it is a duplicate or f prevents the commit. It returns the action for the
// handler, and the response body.
func (b *backend) apply(e ledgerEntry, f faultMode) (action faultMode, receipt string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if stored, ok := b.receiptByKey[e.key]; ok && e.key != "" {
		return noFault, stored
	}
	if f != noFault && f != faultDecline && !b.markFirstAttempt(e.operation) {
		f = noFault
	}
	if f == faultDecline || f == faultCloseBeforeCommit {
		return f, ""
	}
	if _, err := fmt.Fprintf(b.ledger, entryFormat, e.operation, e.key, e.body); err != nil {
		panic(err)
	}
	b.receiptByKey[e.key] = e.operation
	if f == faultCrash {
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL) // with b.mu held, so that no ledger write is torn
		select {}
	}
	return f, e.operation
}

// markFirstAttempt returns true once for each operation, even across restarts.
func (b *backend) markFirstAttempt(operation string) bool {
	return os.Mkdir(filepath.Join(b.dir, "seen-"+operation), 0o700) == nil
}
