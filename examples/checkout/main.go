// Checkout creates an order, pays and sends mail as named operations. Its worker process is killed
// immediately after the payment, and restarted. Each effect is applied once.
//
//	go run ./examples/checkout
//
// The workflow is in checkout.go. This file simulates the crash, on loopback.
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
)

func main() {
	if isWorker() {
		runWorkerMain(os.Stdout)
		return
	}
	s := newShop()
	for _, killAtStep := range []string{"pay", ""} {
		if err := runWorker(s, "cart-42", killAtStep, os.Stdout); err != nil {
			fmt.Println("the worker exited:", err)
		}
		fmt.Printf("the shop has %+v\n\n", s.countEffects())
	}
}

// isWorker reports whether this process was started as "checkout work URL CART".
func isWorker() bool { return len(os.Args) == 4 && os.Args[1] == "work" }

func runWorkerMain(out io.Writer) {
	if err := runCheckout(context.Background(), os.Args[2], os.Args[3], out); err != nil {
		log.Fatal(err)
	}
}

// runWorker runs a checkout as a child process. If killAtStep names a step, it kills the process
// between that step's effect and its response.
func runWorker(s shop, cart, killAtStep string, out io.Writer) error {
	executable, err := os.Executable()
	if err != nil {
		return err
	}
	processCtx, kill := context.WithCancel(context.Background())
	defer kill()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/"+killAtStep {
			s.ServeHTTP(httptest.NewRecorder(), r)
			kill()
			<-r.Context().Done()
		} else {
			s.ServeHTTP(w, r)
		}
	}))
	defer server.Close()

	worker := exec.CommandContext(processCtx, executable, "work", server.URL, cart)
	worker.Stdout, worker.Stderr = out, os.Stderr
	return worker.Run()
}
