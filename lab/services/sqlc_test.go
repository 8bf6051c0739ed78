package services

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/pgtest"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/lab/services/pgxdb"
	"github.com/idemhttp/idem/lab/services/sqldb"
)

// newSqlcHandler inserts orders with the code that sqlc generates for pgx and for database/sql.
func newSqlcHandler(store *dedupe.Store) http.Handler {
	writeResponse := func(w http.ResponseWriter, r *http.Request, id int64, err error) {
		switch {
		case err != nil:
			w.WriteHeader(http.StatusInternalServerError)
		case r.PathValue("item") == "declined":
			w.WriteHeader(http.StatusPaymentRequired)
		default:
			w.WriteHeader(http.StatusCreated)
			fmt.Fprint(w, id)
		}
	}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /pgx/{item}", func(w http.ResponseWriter, r *http.Request) {
		ctx, item := r.Context(), r.PathValue("item")
		id, err := pgxdb.New(postgres.TxFrom(ctx)).CreateOrder(ctx, item)
		writeResponse(w, r, id, err)
	})
	mux.HandleFunc("POST /sql/{item}", func(w http.ResponseWriter, r *http.Request) {
		ctx, item := r.Context(), r.PathValue("item")
		id, err := sqldb.New(dedupe.TxFrom(ctx).Unguarded()).CreateOrder(ctx, item)
		writeResponse(w, r, id, err)
	})
	return authenticate(store.Middleware(accountID)(mux))
}

func newPool(t *testing.T, url string) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func TestSqlc(t *testing.T) {
	store := openShopStore(t, postgres.PgxPool(newPool(t, pgtest.URL(t))))
	s := startServer(t, newSqlcHandler(store))
	for _, driverPath := range []string{"/pgx", "/sql"} {
		first, repeated := s.post(driverPath+"/tea"), s.post(driverPath+"/tea")
		assert.Equal(t, http.StatusCreated, first.status)
		assert.True(t, repeated.isReplayed())
		assert.Equal(t, first.body, repeated.body)
		assert.Equal(t, http.StatusPaymentRequired, s.post(driverPath+"/declined").status)
	}
	assert.Equal(t, "tea tea", listItems(t, store))
}
