package uploads

import (
	"context"
	"flag"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"runtime/metrics"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/tus"
)

var uploadMiB = flag.Int64("upload-mib", 16, "file size in MiB for TestLargeUpload and BenchmarkUpload")

// A countingConn adds the number of bytes written to sentBytes.
type countingConn struct {
	net.Conn
	sentBytes *atomic.Int64
}

func (c countingConn) Write(data []byte) (int, error) {
	byteCount, err := c.Conn.Write(data)
	c.sentBytes.Add(int64(byteCount))
	return byteCount, err
}

// The heap includes the server's, since it runs in this process.
func TestLargeUpload(t *testing.T) {
	const disconnectCount = 20
	size := *uploadMiB << 20
	file := createFile(t, size)
	runOnEachProtocol(t, func(t *testing.T, protocol string) {
		var patchCount, sentBytes, position, maxHeapBytes, maxAllocatedBytes atomic.Int64
		var server *tusdServer
		server = startServer(t, protocol, func(w http.ResponseWriter, r *http.Request, tusd http.Handler) {
			if r.Method == http.MethodPatch && patchCount.Add(1) <= disconnectCount {
				storePrefix(r, tusd, size/(disconnectCount+1))
				server.CloseClientConnections()
				panic(http.ErrAbortHandler)
			}
			tusd.ServeHTTP(w, r)
		})
		client := server.newClient(idem.WithTransportConfig(func(transport *http.Transport) {
			transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
				conn, err := new(net.Dialer).DialContext(ctx, network, address)
				if err != nil {
					return nil, err
				}
				return countingConn{conn, &sentBytes}, nil
			}
		}))
		heapSample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/objects:bytes"}}
		ctx := idem.NewContext(t.Context(), idem.WithUploadProgress(func(sent, total int64) {
			position.Store(size - total + sent)
			metrics.Read(heapSample)
			maxHeapBytes.Store(max(maxHeapBytes.Load(), int64(heapSample[0].Value.Uint64())))
			maxAllocatedBytes.Store(max(maxAllocatedBytes.Load(), int64(heapSample[1].Value.Uint64())))
		}))
		runtime.GC()
		metrics.Read(heapSample)
		initialHeapBytes := int64(heapSample[0].Value.Uint64()) // includes the failed connections of earlier tests

		uploadURL, err := tus.Upload(ctx, client, file, size, tus.Config{Endpoint: server.URL})
		require.NoError(t, err)
		server.requireStored(t, uploadURL, file)
		sentRatio := float64(sentBytes.Load()) / float64(size)
		t.Logf("%d MiB: sent %.3f times the size, peak live heap %.1f MiB, with garbage %.1f MiB",
			*uploadMiB, sentRatio, float64(maxHeapBytes.Load())/(1<<20), float64(maxAllocatedBytes.Load())/(1<<20))
		assert.EqualValues(t, disconnectCount+1, patchCount.Load())
		assert.Equal(t, size, position.Load())
		assert.Less(t, maxHeapBytes.Load()-initialHeapBytes, int64(16<<20))
		if size >= 1<<30 { // each disconnect loses the socket buffers, whose size is independent of the file's
			assert.Less(t, sentRatio, 1.1)
		}
	})
}

// BenchmarkUpload compares tus with a PUT through plain net/http. Both servers write to a file.
func BenchmarkUpload(b *testing.B) {
	size := *uploadMiB << 20
	file := createFile(b, size)
	for _, protocol := range protocols {
		putPath := filepath.Join(b.TempDir(), "put")
		server := startServer(b, protocol, func(w http.ResponseWriter, r *http.Request, tusd http.Handler) {
			if r.Method != http.MethodPut {
				tusd.ServeHTTP(w, r)
				return
			}
			output, err := os.Create(putPath)
			if assert.NoError(b, err) {
				defer output.Close()
				_, err = io.Copy(output, r.Body)
				assert.NoError(b, err)
			}
		})
		b.Run(protocol+"/PUT", func(b *testing.B) {
			b.SetBytes(size)
			for b.Loop() {
				req, err := http.NewRequest(http.MethodPut, server.URL, io.NewSectionReader(file, 0, size))
				require.NoError(b, err)
				req.ContentLength = size
				resp, err := server.Client().Do(req)
				require.NoError(b, err)
				resp.Body.Close()
				require.NoError(b, os.Remove(putPath))
			}
		})
		runUpload := func(name string, config tus.Config) {
			b.Run(protocol+"/"+name, func(b *testing.B) {
				client := server.newClient()
				b.SetBytes(size)
				for b.Loop() {
					uploadURL, err := tus.Upload(b.Context(), client, file, size, config)
					require.NoError(b, err)
					require.NoError(b, os.Remove(server.getStoredPath(uploadURL)))
				}
			})
		}
		runUpload("tus", tus.Config{Endpoint: server.URL})
		runUpload("tusWithSaveState", tus.Config{Endpoint: server.URL, SaveState: func(tus.State) error { return nil }})
	}
}
