package services

import (
	"context"
	_ "embed"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
)

func TestMain(m *testing.M) {
	defer mysqltest.Stop()
	pgtest.Main(m)
}

//go:embed schema.sql
var schema string

func openShopStore(t *testing.T, db dedupe.Database) *dedupe.Store {
	store, err := dedupe.Open(t.Context(), db, dedupe.WithLogger(slog.New(slog.NewTextHandler(t.Output(), nil))))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	_, err = store.DB().Exec(schema)
	require.NoError(t, err)
	return store
}

func newShopStore(t *testing.T) *dedupe.Store { return openShopStore(t, postgres.URL(pgtest.URL(t))) }

func insertOrder(ctx context.Context, item string) (id int64, err error) {
	err = dedupe.TxFrom(ctx).QueryRowContext(ctx, `INSERT INTO orders (item) VALUES ($1) RETURNING id`, item).Scan(&id)
	return id, err
}

// listItems returns the items in the orders table, separated by spaces.
func listItems(t *testing.T, store *dedupe.Store) (list string) {
	require.NoError(t, store.DB().QueryRow(`SELECT COALESCE(string_agg(item, ' ' ORDER BY id), '') FROM orders`).Scan(&list))
	return list
}

type accountKey struct{}

func accountID(r *http.Request) string {
	id, _ := r.Context().Value(accountKey{}).(string)
	return id
}

// withAccount returns r with the account ID in its context, or nil if r has no bearer token.
func withAccount(r *http.Request) *http.Request {
	token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if !ok {
		return nil
	}
	return r.WithContext(context.WithValue(r.Context(), accountKey{}, token))
}

func authenticate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r = withAccount(r)
		if r == nil {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

type postResult struct {
	status int // 0 if no response was received
	header http.Header
	body   string
	err    error // from Client.Do or from reading the body
}

func (r postResult) isReplayed() bool { return r.header.Get("Idempotent-Replayed") == "true" }

type testServer struct{ *httptest.Server }

func startServer(t *testing.T, h http.Handler) testServer {
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return testServer{server}
}

// post sends a POST with path as its idempotency key.
func (s testServer) post(path string) postResult {
	return s.postWithAuthorization("Bearer alice", path)
}

func (s testServer) postWithAuthorization(authorization, path string) postResult {
	req := httptest.NewRequest(http.MethodPost, s.URL+path, strings.NewReader("{}"))
	req.RequestURI = ""
	req.Header.Set("Authorization", authorization)
	req.Header.Set("Idempotency-Key", path)
	resp, err := s.Client().Do(req)
	if err != nil {
		return postResult{err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return postResult{resp.StatusCode, resp.Header, string(body), err}
}
