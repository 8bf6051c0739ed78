// Download fetches a file over a connection that is closed four times. The caller reads one
// continuous body, because idem resumes with Range requests.
//
//	go run ./examples/download
//
// It starts its own server on loopback, and writes no files.
package main

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/idemhttp/idem"
)

func main() {
	file := make([]byte, 20<<20)
	rand.Read(file)
	server := httptest.NewServer(newFlakyHandler(file))

	var received bytes.Buffer
	if err := downloadFile(&received, server.URL, os.Stdout); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("served   sha256 %x\nreceived sha256 %x\n", sha256.Sum256(file), sha256.Sum256(received.Bytes()))
}

// downloadFile copies the body of url to dst, and writes a progress bar to progressOutput.
func downloadFile(dst io.Writer, url string, progressOutput io.Writer) error {
	// The observer only prints the retries. Resuming is enabled by default.
	client := idem.NewClient(idem.NoKeys(), idem.WithObserver(func(a idem.Attempt) {
		if a.Retry && a.Err != nil {
			fmt.Fprintf(progressOutput, "\n%v; resuming\n", a.Err)
		}
	}))
	resp, err := client.Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("the server returned %s", resp.Status)
	}

	bar := progressbar.NewOptions64(resp.ContentLength, progressbar.OptionSetWriter(progressOutput), progressbar.OptionShowBytes(true),
		progressbar.OptionThrottle(50*time.Millisecond))
	n, err := io.Copy(io.MultiWriter(dst, bar), resp.Body)
	if err != nil {
		return err
	}
	fmt.Fprintf(progressOutput, "\n%d bytes in %d requests\n", n, idem.Inspect(resp, nil).Attempts)
	return nil
}
