package recipes

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/idemtest"
)

// echoOnce echoes one message and then closes the connection.
func echoOnce(w http.ResponseWriter, r *http.Request) {
	conn, err := websocket.Accept(w, r, nil)
	if err != nil {
		return
	}
	defer func() { _ = conn.CloseNow() }()
	if messageType, message, err := conn.Read(r.Context()); err == nil {
		_ = conn.Write(r.Context(), messageType, message)
	}
}

func TestWebSocket(t *testing.T) {
	const timeout = 250 * time.Millisecond
	faults := idemtest.Script(idemtest.Status(http.StatusServiceUnavailable), idemtest.LoseRequest())
	url := startServer(t, faults.Handler(http.HandlerFunc(echoOnce))).URL
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()

	client := idem.NewClient(idem.NoKeys(), idem.WithAttemptTimeout(timeout))
	conn, resp, err := websocket.Dial(ctx, url, &websocket.DialOptions{HTTPClient: client})
	require.NoError(t, err)
	defer func() { _ = conn.CloseNow() }()
	handshakeCount := idem.Inspect(resp, nil).Attempts
	assert.GreaterOrEqual(t, handshakeCount, 3)

	// The attempt timeout does not apply to reads on the upgraded connection.
	time.AfterFunc(2*timeout, func() { _ = conn.Write(ctx, websocket.MessageText, []byte("hello")) })
	_, message, err := conn.Read(ctx)
	require.NoError(t, err)
	assert.Equal(t, "hello", string(message))

	_, _, err = conn.Read(ctx)
	require.Error(t, err)
	assert.LessOrEqual(t, faults.Requests(), handshakeCount, "a closed WebSocket is not redialed")
}
