// Upload sends a file to a tus server with a progress bar, and resumes after failures.
//
//	go run ./examples/upload -url URL FILE
//
// It stores the upload's state in the user's cache directory until the upload is complete, so a second
// run resumes an interrupted one. Without arguments, it uploads random data to its own faulty server
// on loopback.
package main

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net/http/httptest"
	"os"
	"path/filepath"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/tus"
)

func main() {
	log.SetFlags(0)
	endpoint := flag.String("url", "", "the tus server's creation endpoint")
	flag.Parse()
	var err error
	switch {
	case *endpoint == "" && flag.NArg() == 0:
		err = runDemo(os.Stdout)
	case *endpoint != "" && flag.NArg() == 1:
		var cacheDirectory string
		if cacheDirectory, err = os.UserCacheDir(); err == nil {
			err = uploadFile(context.Background(), *endpoint, flag.Arg(0), filepath.Join(cacheDirectory, "idem-upload"), os.Stdout)
		}
	default:
		err = errors.New("usage: upload [-url URL FILE]")
	}
	if err != nil {
		log.Fatal(err)
	}
}

// uploadFile uploads the file at path to endpoint, and writes a progress bar to output. It keeps the
// state of an incomplete upload in stateDirectory.
func uploadFile(ctx context.Context, endpoint, path, stateDirectory string, output io.Writer) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	absolutePath, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	stateName := fmt.Sprintf("%x.json", sha256.Sum256([]byte(endpoint+"\x00"+absolutePath)))
	size, statePath := info.Size(), filepath.Join(stateDirectory, stateName)
	state, err := loadState(statePath)
	if err != nil {
		return err
	}

	bar := progressbar.NewOptions64(max(size, 1), progressbar.OptionSetWriter(output), progressbar.OptionShowBytes(true),
		progressbar.OptionThrottle(50*time.Millisecond))
	ctx = idem.NewContext(ctx, idem.WithUploadProgress(func(sent, total int64) {
		_ = bar.Set64(size - total + sent)
	}))
	client := idem.NewClient(idem.NoKeys())
	config := tus.Config{
		Endpoint:  endpoint,
		Metadata:  map[string]string{"filename": info.Name()},
		State:     state,
		SaveState: func(state tus.State) error { return saveState(statePath, state) },
	}
	uploadURL, err := tus.Upload(ctx, client, file, size, config)
	if errors.Is(err, tus.ErrSourceChanged) || errors.Is(err, tus.ErrUploadGone) {
		fmt.Fprintf(output, "\n%v; starting a new upload\n", err)
		if info, err = file.Stat(); err != nil {
			return err
		}
		size, config.State = info.Size(), tus.State{}
		bar.Reset()
		bar.ChangeMax64(max(size, 1))
		uploadURL, err = tus.Upload(ctx, client, file, size, config)
	}
	if err != nil {
		return err
	}
	fmt.Fprintf(output, "\nuploaded %d bytes to %q\n", size, uploadURL)
	return os.Remove(statePath)
}

// loadState returns the state that statePath holds, or the zero State if that file does not exist.
func loadState(statePath string) (state tus.State, err error) {
	data, err := os.ReadFile(statePath)
	if errors.Is(err, fs.ErrNotExist) {
		return tus.State{}, nil
	} else if err != nil {
		return tus.State{}, err
	}
	if err := json.Unmarshal(data, &state); err != nil {
		return tus.State{}, fmt.Errorf("state file %q is invalid; delete it to start a new upload: %w", statePath, err)
	}
	return state, nil
}

func saveState(statePath string, state tus.State) error {
	data, err := json.Marshal(state)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(statePath), 0o700); err != nil {
		return err
	}
	return os.WriteFile(statePath, data, 0o600)
}

// runDemo uploads a temporary file of 20 MiB to a server that closes the connection every 3 MiB.
func runDemo(output io.Writer) error {
	directory, err := os.MkdirTemp("", "upload")
	if err != nil {
		return err
	}
	defer os.RemoveAll(directory)
	path, content := filepath.Join(directory, "random.bin"), make([]byte, 20<<20)
	rand.Read(content)
	if err := os.WriteFile(path, content, 0o600); err != nil {
		return err
	}
	handler := &faultyHandler{maxBytesPerRequest: 3 << 20}
	server := httptest.NewServer(handler)
	defer server.Close()
	if err := uploadFile(context.Background(), server.URL, path, directory, output); err != nil {
		return err
	}
	received, disconnectCount := handler.getResult()
	fmt.Fprintf(output, "%d disconnects\nsent     sha256 %x\nreceived sha256 %x\n", disconnectCount, sha256.Sum256(content), sha256.Sum256(received))
	return nil
}
