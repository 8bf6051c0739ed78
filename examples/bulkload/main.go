// Bulkload sends a price list in 500 batches to a service built on dedupe. The loader is killed at
// batch 347 and restarted, and each row is stored exactly once.
//
//	go run ./examples/bulkload
//
// The loader, in loader.go, stores no checkpoint. The service is in service.go. This file simulates
// the crash, using loopback and a temporary database.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strconv"
)

func main() {
	var err error
	if isLoader() {
		err = loadBatches(context.Background(), os.Args[2], os.Args[3], os.Stdout)
	} else {
		err = runDemo(context.Background(), os.Stdout)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// isLoader reports whether this process was started as "bulkload load URL ID".
func isLoader() bool { return len(os.Args) == 4 && os.Args[1] == "load" }

func runDemo(ctx context.Context, out io.Writer) error {
	dir, err := os.MkdirTemp("", "bulkload")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	s, err := openService(ctx, filepath.Join(dir, "prices.db"))
	if err != nil {
		return err
	}
	defer s.store.Close()

	for _, killAtBatch := range []int{347, 0} {
		if err := runLoader(ctx, s, "monday", killAtBatch, out); err != nil {
			return err
		}
		stagedCount, liveCount, err := s.countRows(ctx)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "%d rows staged, %d live\n\n", stagedCount, liveCount)
	}
	return nil
}

// runLoader runs the loader as a child process. Unless killAtBatch is 0, it kills the process after
// that batch is committed and before the response is sent.
func runLoader(ctx context.Context, service http.Handler, loadID string, killAtBatch int, out io.Writer) error {
	processCtx, kill := context.WithCancel(ctx)
	defer kill()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if path.Base(r.URL.Path) != strconv.Itoa(killAtBatch) {
			service.ServeHTTP(w, r)
			return
		}
		service.ServeHTTP(httptest.NewRecorder(), r)
		kill()
		<-r.Context().Done()
	}))
	defer server.Close()

	executable, err := os.Executable()
	if err != nil {
		return err
	}
	loader := exec.CommandContext(processCtx, executable, "load", server.URL, loadID)
	loader.Stdout, loader.Stderr = out, os.Stderr
	err = loader.Run()
	if err != nil && processCtx.Err() != nil {
		fmt.Fprintf(out, "\nthe loader was killed at batch %d: %v\n", killAtBatch, err)
		return ctx.Err()
	}
	return err
}
