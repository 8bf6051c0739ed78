package crash

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/sqlite"
	"github.com/idemhttp/idem/lab/internal/ledgerproc"
)

// A webhook is a receipt endpoint that deduplicates only by idempotency key.
type webhook struct {
	url          string
	store        *dedupe.Store
	requestCount atomic.Int64
}

func newWebhook(t *testing.T) *webhook {
	h := &webhook{store: openStore(t, sqlite.File(filepath.Join(t.TempDir(), "webhook.db")))}
	_, err := h.store.DB().Exec(`CREATE TABLE receipts (id TEXT, amount INTEGER)`)
	require.NoError(t, err)

	deduplicated := h.store.Middleware(func(*http.Request) string { return "ledger" })(http.HandlerFunc(storeReceipt))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.requestCount.Add(1)
		deduplicated.ServeHTTP(w, r)
	}))
	t.Cleanup(server.Close)
	h.url = server.URL
	return h
}

func storeReceipt(w http.ResponseWriter, r *http.Request) {
	var c ledgerproc.Charge
	err := json.NewDecoder(r.Body).Decode(&c)
	if err == nil {
		_, err = dedupe.TxFrom(r.Context()).ExecContext(r.Context(), `INSERT INTO receipts VALUES ($1, $2)`, c.ID, c.Amount)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.WriteHeader(http.StatusNoContent)
}

func (h *webhook) listReceipts(t *testing.T) (receipts []ledgerproc.Charge) {
	var receiptsJSON []byte
	query := `SELECT json_group_array(json_object('id', id, 'amount', amount)) FROM receipts`
	require.NoError(t, h.store.ReadDB().QueryRow(query).Scan(&receiptsJSON))
	require.NoError(t, json.Unmarshal(receiptsJSON, &receipts))
	return receipts
}
