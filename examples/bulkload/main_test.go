package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem"
)

// TestMain runs the test binary as the loader when runLoader starts it.
func TestMain(m *testing.M) {
	if isLoader() {
		main()
		return
	}
	os.Exit(m.Run())
}

var previousPrices = []row{{SKU: "discontinued", Cents: 1}}

// newService returns a service that has the prices of the load "last-week".
func newService(t *testing.T) *service {
	s, err := openService(t.Context(), filepath.Join(t.TempDir(), "prices.db"))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.store.Close()) })
	require.Equal(t, http.StatusNoContent, sendRequest(s, "a", "/loads/last-week/batches/1", `[{"sku": "discontinued", "cents": 1}]`))
	require.Equal(t, http.StatusNoContent, sendRequest(s, "b", "/loads/last-week/swap", `{"rows": 1}`))
	return s
}

func sendRequest(s *service, key, path, body string) (status int) {
	req := httptest.NewRequest(http.MethodPost, path, strings.NewReader(body))
	req.Header.Set("Idempotency-Key", key)
	w := httptest.NewRecorder()
	s.ServeHTTP(w, req)
	return w.Code
}

// readTable returns the rows of the named table, and requires that all of them have loadID.
func readTable(t *testing.T, s *service, name, loadID string) (result []row) {
	rows, err := s.store.ReadDB().Query(fmt.Sprintf(`SELECT load_id, sku, cents FROM %s ORDER BY sku`, name))
	require.NoError(t, err)
	defer rows.Close()
	for rows.Next() {
		var actualLoadID string
		var r row
		require.NoError(t, rows.Scan(&actualLoadID, &r.SKU, &r.Cents))
		require.Equal(t, loadID, actualLoadID)
		result = append(result, r)
	}
	require.NoError(t, rows.Err())
	return result
}

func readSourceRows(lastBatch int) (result []row) {
	for n := 1; n <= lastBatch; n++ {
		result = append(result, readBatch(n)...)
	}
	return result
}

func TestRerunAfterKillAtBatch347(t *testing.T) {
	s := newService(t)
	var out strings.Builder

	require.NoError(t, runLoader(t.Context(), s, "monday", 347, &out))
	require.Contains(t, out.String(), "was killed at batch 347")
	assert.Equal(t, readSourceRows(347), readTable(t, s, "staging", "monday"))
	assert.Equal(t, previousPrices, readTable(t, s, "prices", "last-week"), "a partial load is not visible in prices")

	require.NoError(t, runLoader(t.Context(), s, "monday", 0, &out))
	assert.Contains(t, out.String(), "500/500")
	assert.Contains(t, out.String(), "347 batches were replayed, 153 are new")
	assert.Equal(t, readSourceRows(500), readTable(t, s, "prices", "monday"))
	assert.Empty(t, readTable(t, s, "staging", "monday"))
}

func TestRerunWithAnotherBatchSizeFails(t *testing.T) {
	s := newService(t)
	server := httptest.NewServer(s)
	defer server.Close()
	loadCtx := idem.NewContext(t.Context(), idem.WithOperation("load", "monday"))
	batchCtx := idem.NewContext(loadCtx, idem.WithOperation("batch", "1"))
	_, err := postJSON(batchCtx, idem.NewClient(idem.KeysHonoredBy(server.URL)), server.URL+"/loads/monday/batches/1", readSourceRows(2))
	require.NoError(t, err)

	require.ErrorContains(t, loadBatches(t.Context(), server.URL, "monday", io.Discard), "already used")
	assert.Equal(t, previousPrices, readTable(t, s, "prices", "last-week"))
}

func TestBatchWithExpiredKeyIsUpserted(t *testing.T) {
	s := newService(t)
	for _, key := range []string{"expired", "new"} {
		require.Equal(t, http.StatusNoContent, sendRequest(s, key, "/loads/monday/batches/1", `[{"sku": "tea", "cents": 350}]`))
	}
	assert.Equal(t, []row{{SKU: "tea", Cents: 350}}, readTable(t, s, "staging", "monday"))
}

func TestIncompleteLoadIsNotSwappedIn(t *testing.T) {
	s := newService(t)
	require.Equal(t, http.StatusNoContent, sendRequest(s, "1", "/loads/monday/batches/1", `[{"sku": "tea", "cents": 350}]`))

	assert.Equal(t, http.StatusPreconditionFailed, sendRequest(s, "2", "/loads/monday/swap", `{"rows": 2}`))
	assert.Equal(t, previousPrices, readTable(t, s, "prices", "last-week"))
	assert.Len(t, readTable(t, s, "staging", "monday"), 1)
}
