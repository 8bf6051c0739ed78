package dedupe_test

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
)

func TestReplay(t *testing.T) {
	forEachDatabase(t, func(t *testing.T, db dedupe.Database) {
		handler := func(w http.ResponseWriter, r *http.Request) {
			assert.NoError(t, writeEffect(r.Context(), "x"))
			h := w.Header()
			h.Set("Location", "/things/1")
			h["X-Many"] = []string{"a, b", "\xff&=;"}
			h["Content-Type"] = nil
			h.Set("Content-Length", "999")
			h.Set("Trailer", "X-Sum")
			w.WriteHeader(http.StatusEarlyHints)
			w.WriteHeader(http.StatusAccepted)
			h.Set("X-Late", "ignored")
			_, _ = io.WriteString(w, "<html>\x00\xff")
			h.Set("X-Sum", "7")
		}
		a := newApp(t, db)
		first := a.startServer(handler).post("k", "x")
		replay := newApp(t, db).startServer(handler).post("k", "x")

		assert.False(t, first.isReplayed())
		assert.True(t, replay.isReplayed())
		for _, r := range []testResponse{first, replay} {
			r.header.Del("Date")
			r.header.Del("Idempotent-Replayed")
			assert.Equal(t, testResponse{http.StatusAccepted, http.Header{
				"Location":              {"/things/1"},
				"X-Many":                {"a, b", "\xff&=;"},
				"Idempotency-Retention": {"86400"},
				"Trailer:X-Sum":         {"7"},
			}, "<html>\x00\xff"}, r)
		}
		assert.Equal(t, []string{"x"}, a.listEffects())
	})
}

func TestCookiesAndOuterHeadersAreNotStored(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		inner := a.wrapHandler(func(w http.ResponseWriter, _ *http.Request) {
			http.SetCookie(w, &http.Cookie{Name: "session", Value: "secret"})
			w.Header()["set-cookie"] = []string{"odd=secret"}
			w.Header().Del("X-Unwanted")
			w.WriteHeader(http.StatusOK)
		})
		var requests atomic.Int64
		s := newServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("X-Request-Id", fmt.Sprint(requests.Add(1)))
			w.Header().Set("X-Unwanted", "yes")
			inner.ServeHTTP(w, r)
		}))

		first, replay := s.post("k", ""), s.post("k", "")
		assert.Len(t, first.header["Set-Cookie"], 2)
		assert.True(t, replay.isReplayed())
		assert.Empty(t, replay.header["Set-Cookie"])
		assert.Zero(t, a.countRows(`dedupe_keys WHERE header LIKE '%secret%'`))
		assert.Equal(t, "1", first.header.Get("X-Request-Id"))
		assert.Equal(t, "2", replay.header.Get("X-Request-Id"))
		assert.Empty(t, first.header["X-Unwanted"])
		assert.Empty(t, replay.header["X-Unwanted"])
	})
}

func TestStatusDecidesTheCommit(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			status, _ := strconv.Atoi(r.Header.Get("Idempotency-Key"))
			assert.NoError(t, writeEffect(r.Context(), strconv.Itoa(status)))
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(status)
		})
		for status, commits := range map[int]bool{
			200: true, 204: true, 301: true, 302: true, 303: true,
			300: false, 304: false, 307: false, 308: false, 400: false, 409: false, 429: false, 500: false, 503: false,
		} {
			assert.Equal(t, status, s.post(strconv.Itoa(status), "").status)
			replay := s.post(strconv.Itoa(status), "")
			assert.Equal(t, status, replay.status)
			assert.Equal(t, commits, replay.isReplayed(), status)
		}
		assert.Equal(t, []string{"200", "204", "301", "302", "303"}, a.listEffects())
		assert.Equal(t, 5, a.countRows("dedupe_keys"))
	})
}

func TestMuxRedirectLeavesTheKeyUnused(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		mux := http.NewServeMux()
		mux.HandleFunc("POST /things/", a.handleCreate)
		s := a.startServer(mux.ServeHTTP)
		assert.Equal(t, http.StatusTemporaryRedirect, s.doRequest(s.newRequest("POST", "/things", "k", "x")).status)
		assert.Equal(t, http.StatusCreated, s.doRequest(s.newRequest("POST", "/things/", "k", "x")).status)
	})
}

func TestPanicRollsBack(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			a.handleCreate(w, r)
			if a.runCount.Load() == 1 {
				panic("boom")
			}
		})
		_, err := s.tryRequest(s.newRequest("POST", "/", "k", "x"))
		require.Error(t, err, "the panic reaches the server, which closes the connection")
		assert.Empty(t, a.listEffects())
		assert.Equal(t, "run 2", s.post("k", "x").body)
		assert.Equal(t, []string{"x"}, a.listEffects())
	})
}

func TestErrorAfterSuccessRollsBack(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		r := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			a.handleCreate(w, r)
			http.Error(w, "recovered", http.StatusInternalServerError)
		}).post("k", "x")
		assert.Equal(t, http.StatusInternalServerError, r.status)
		assert.Equal(t, "recovered\n", r.body)
		assert.Empty(t, a.listEffects())
	})
}

func TestStoreRefusal(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			ctx := r.Context()
			assert.NoError(t, writeEffect(ctx, "x"))
			_, err := dedupe.TxFrom(ctx).ExecContext(ctx, uniqueViolationSQL)
			assert.Error(t, err)
			dedupe.StoreRefusal(ctx)
			status, _ := strconv.Atoi(r.Header.Get("Idempotency-Key"))
			http.Error(w, fmt.Sprint("run ", a.runCount.Load()), status)
		})
		first, replay := s.post("402", ""), s.post("402", "")
		assert.False(t, first.isReplayed())
		assert.True(t, replay.isReplayed())
		assert.Equal(t, http.StatusPaymentRequired, replay.status)
		assert.Equal(t, "run 1\n", replay.body)
		assertProblem(t, s.post("402", "other"), http.StatusUnprocessableEntity, "already used")

		s.post("500", "")
		assert.Equal(t, "run 3\n", s.post("500", "").body, "a 5xx is never final")
		assert.Empty(t, a.listEffects())
	})
}

func TestResponseSizeLimit(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			key := r.Header.Get("Idempotency-Key")
			assert.NoError(t, writeEffect(r.Context(), key))
			switch key {
			case "header":
				w.Header().Set("X-Big", strings.Repeat("x", 17<<10))
			case "body":
				_, _ = io.WriteString(w, "x")
			}
			_, err := w.Write(make([]byte, 1<<20))
			assert.Equal(t, key == "body", err != nil)
		})
		assertProblem(t, s.post("body", ""), http.StatusInternalServerError, "limit of 1048576 bytes")
		assertProblem(t, s.post("header", ""), http.StatusInternalServerError, "limit of 16384 bytes")
		s.post("fits", "")
		assert.Len(t, s.post("fits", "").body, 1<<20)
		assert.Equal(t, []string{"fits"}, a.listEffects())
	})
}

// A startHookWriter calls onStart when the response starts.
type startHookWriter struct {
	http.ResponseWriter
	onStart func()
}

func (w startHookWriter) WriteHeader(status int) {
	w.onStart()
	w.ResponseWriter.WriteHeader(status)
}

func TestNothingIsSentBeforeTheCommit(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		inner := a.wrapHandler(func(w http.ResponseWriter, r *http.Request) {
			a.handleCreate(w, r)
			assert.ErrorIs(t, http.NewResponseController(w).Flush(), http.ErrNotSupported)
			_, _, err := http.NewResponseController(w).Hijack()
			assert.ErrorIs(t, err, http.ErrNotSupported)
		})
		var startCount atomic.Int64
		s := newServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			inner.ServeHTTP(startHookWriter{w, func() {
				startCount.Add(1)
				assert.Zero(t, a.DB().Stats().InUse, "a slow reader must hold no connection")
				assert.Equal(t, 1, a.countRows("effects"))
			}}, r)
		}))
		assert.Equal(t, http.StatusCreated, s.post("k", "x").status)
		assert.EqualValues(t, 1, startCount.Load())
	})
}

func TestDeadlinesPassThrough(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		inner := a.wrapHandler(func(w http.ResponseWriter, r *http.Request) {
			controller := http.NewResponseController(w)
			assert.NoError(t, controller.EnableFullDuplex())
			assert.NoError(t, controller.SetReadDeadline(time.Time{}))
			assert.NoError(t, controller.SetWriteDeadline(time.Now().Add(time.Minute)))
			a.handleCreate(w, r)
		})
		s := newServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			// The response arrives only if the handler extends this expired deadline.
			assert.NoError(t, http.NewResponseController(w).SetWriteDeadline(time.Unix(1, 0)))
			inner.ServeHTTP(w, r)
		}))
		assert.Equal(t, http.StatusCreated, s.post("k", "x").status)
	})
}

func TestHandlerWithoutResponseRollsBack(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			assert.NoError(t, writeEffect(r.Context(), "x"))
			w.WriteHeader(http.StatusEarlyHints)
		}, dedupe.WithOptionalKey())
		for _, key := range []string{"k", ""} {
			assertProblem(t, s.post(key, ""), http.StatusInternalServerError, "rolled back")
		}
		assert.Empty(t, a.listEffects())
		assert.Contains(t, a.log.String(), "call WriteHeader")
	})
}

func TestCommitRefusal(t *testing.T) {
	forEachDialect(t, func(t *testing.T, a *app) {
		s := a.startServer(func(w http.ResponseWriter, r *http.Request) {
			ctx, key := r.Context(), r.Header.Get("Idempotency-Key")
			assert.NoError(t, writeEffect(ctx, key))
			dedupe.CommitRefusal(ctx)
			switch key {
			case "outage":
				w.WriteHeader(http.StatusBadGateway)
			case "recovered":
				defer w.WriteHeader(http.StatusInternalServerError)
			case "ignored error":
				_, _ = dedupe.TxFrom(ctx).ExecContext(ctx, uniqueViolationSQL)
			}
			w.WriteHeader(http.StatusPaymentRequired)
		})
		for _, replayed := range []bool{false, true} {
			r := s.post("declined", "")
			assert.Equal(t, http.StatusPaymentRequired, r.status)
			assert.Equal(t, replayed, r.isReplayed())
		}
		assert.Equal(t, http.StatusBadGateway, s.post("outage", "").status)
		assert.Equal(t, http.StatusInternalServerError, s.post("recovered", "").status)
		assertProblem(t, s.post("ignored error", ""), http.StatusInternalServerError, "rolled back")
		assert.Equal(t, []string{"declined"}, a.listEffects())
		assert.Equal(t, dedupe.Refused, a.queryState(a.Lookup, "alice", "declined"))
	})
}
