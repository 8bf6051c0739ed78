package dedupe_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"time"

	"github.com/idemhttp/idem/dedupe"
)

// This service authenticates its callers, and requests one shipment for each order.
func Example_orderService() {
	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	defer stop()
	store, remove := openShop(ctx)
	defer remove()
	warehouse := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		fmt.Println("the warehouse received", r.Method, r.URL.Path)
		stop()
	}))
	defer warehouse.Close()

	mux := http.NewServeMux()
	mux.HandleFunc("POST /orders", func(w http.ResponseWriter, r *http.Request) {
		ctx := r.Context()
		tx := dedupe.TxFrom(ctx)
		var orderID int64
		err := tx.QueryRowContext(ctx, `INSERT INTO orders (item) VALUES ($1) RETURNING id`, r.FormValue("item")).Scan(&orderID)
		if err != nil {
			http.Error(w, "try again", http.StatusInternalServerError)
			return
		}
		_, err = tx.Enqueue(ctx, dedupe.Call{
			URL:    warehouse.URL + "/shipments",
			Header: http.Header{"Content-Type": {"application/json"}},
			Body:   fmt.Appendf(nil, `{"order": %d}`, orderID),
		})
		if err != nil {
			http.Error(w, "try again", http.StatusInternalServerError)
			return
		}
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintln(w, "order", orderID)
	})

	type accountKey struct{}
	authenticate := func(next http.Handler) http.Handler { // a placeholder that accepts every request
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), accountKey{}, "account-1")))
		})
	}
	accountID := func(r *http.Request) string {
		id, _ := r.Context().Value(accountKey{}).(string) // set by authenticate
		return id
	}
	handler := authenticate(store.Middleware(accountID)(mux))

	postTwice(handler)

	// The warehouse retains keys for 24 hours. Relay blocks until ctx is canceled.
	if err := store.Relay(ctx, http.DefaultClient, 24*time.Hour); err != nil {
		log.Print(err)
	}
	// Output:
	// 201 replayed="" order 1
	// 201 replayed="true" order 1
	// the warehouse received POST /shipments
}
