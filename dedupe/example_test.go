package dedupe_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

// accountID is a placeholder for the result of your authentication.
func accountID(*http.Request) string { return "account-1" }

// openShop returns a temporary store with a table of orders.
func openShop(ctx context.Context) (store *dedupe.Store, remove func()) {
	dir, err := os.MkdirTemp("", "shop")
	if err != nil {
		log.Fatal(err)
	}
	store, err = dedupe.Open(ctx, sqlite.File(filepath.Join(dir, "shop.db")))
	if err != nil {
		log.Fatal(err)
	}
	if _, err := store.DB().ExecContext(ctx, `CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)`); err != nil {
		log.Fatal(err)
	}
	return store, func() {
		store.Close()
		os.RemoveAll(dir)
	}
}

// postTwice sends the same request twice and prints the responses.
func postTwice(h http.Handler) {
	for range 2 {
		w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/orders?item=tea", nil)
		r.Header.Set("Idempotency-Key", "5d1f6c0e")
		h.ServeHTTP(w, r)
		fmt.Printf("%d replayed=%q %s", w.Code, w.Header().Get("Idempotent-Replayed"), w.Body)
	}
}

func Example() {
	store, remove := openShop(context.Background())
	defer remove()

	mux := http.NewServeMux()
	mux.HandleFunc("POST /orders", func(w http.ResponseWriter, r *http.Request) {
		ctx := r.Context()
		var id int64
		err := dedupe.TxFrom(ctx).QueryRowContext(ctx,
			`INSERT INTO orders (item) VALUES ($1) RETURNING id`, r.FormValue("item")).Scan(&id)
		if err != nil {
			http.Error(w, "try again", http.StatusInternalServerError)
			return
		}
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintln(w, "order", id)
	})
	handler := store.Middleware(accountID)(mux)

	postTwice(handler)
	// Output:
	// 201 replayed="" order 1
	// 201 replayed="true" order 1
}

func ExampleOpen() {
	ctx := context.Background()

	db := sqlite.File("shop.db")
	if url := os.Getenv("DATABASE_URL"); url != "" {
		db = postgres.URL(url)
	}
	store, err := dedupe.Open(ctx, db)
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
}

func ExampleStoreRefusal() {
	store, remove := openShop(context.Background())
	defer remove()

	postTwice(store.Middleware(accountID)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		dedupe.StoreRefusal(r.Context())
		http.Error(w, "insufficient funds", http.StatusPaymentRequired)
	})))
	// Output:
	// 402 replayed="" insufficient funds
	// 402 replayed="true" insufficient funds
}

func ExampleStore_Once() {
	ctx := context.Background()
	store, remove := openShop(ctx)
	defer remove()

	for _, msg := range []struct{ ID, Item string }{{"m1", "tea"}, {"m2", "milk"}, {"m1", "tea"}} {
		ran, err := store.Once(ctx, "order-intake", msg.ID, func(ctx context.Context, tx *dedupe.Tx) error {
			_, err := tx.ExecContext(ctx, `INSERT INTO orders (item) VALUES ($1)`, msg.Item)
			return err
		})
		if err != nil {
			continue // not acknowledged, so the queue delivers it again
		}
		fmt.Println("acknowledge", msg.ID, "ran:", ran)
	}
	// Output:
	// acknowledge m1 ran: true
	// acknowledge m2 ran: true
	// acknowledge m1 ran: false
}

func ExampleStore_Relay() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	store, remove := openShop(ctx)
	defer remove()
	warehouse := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		fmt.Println("warehouse got", r.Method, r.URL.Path)
		stop()
	}))
	defer warehouse.Close()

	_, err := store.Once(ctx, "shipping", "order-1", func(ctx context.Context, tx *dedupe.Tx) error {
		_, err := tx.Enqueue(ctx, dedupe.Call{
			URL:    warehouse.URL + "/shipments",
			Header: http.Header{"Content-Type": {"application/json"}},
			Body:   []byte(`{"order": 1}`),
		})
		return err
	})
	if err != nil {
		fmt.Println(err)
		return
	}

	// The warehouse retains keys for 24 hours. Relay returns when ctx ends.
	err = store.Relay(ctx, http.DefaultClient, 24*time.Hour)
	fmt.Println(err)
	// Output:
	// warehouse got POST /shipments
	// <nil>
}

func ExampleStore_Undelivered() {
	ctx := context.Background()
	store, remove := openShop(ctx)
	defer remove()

	for call, err := range store.Undelivered(ctx) {
		if err == nil && !call.Expired {
			err = store.Requeue(ctx, call.ID)
		}
		if err != nil {
			log.Print(err)
		}
	}
}

func ExampleStore_Send() {
	dir, _ := os.MkdirTemp("", "journal")
	defer os.RemoveAll(dir)
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Println("the API pays")
		w.WriteHeader(http.StatusCreated)
	}))
	defer api.Close()

	pay := func(ctx context.Context, invoice string) (dedupe.Answer, error) {
		store, err := dedupe.Open(ctx, sqlite.File(filepath.Join(dir, "journal.db")))
		if err != nil {
			return dedupe.Answer{}, err
		}
		defer store.Close()
		go store.Relay(ctx, http.DefaultClient, 24*time.Hour) //nolint:errcheck // Close stops it

		return store.Send(ctx, "pay "+invoice, dedupe.Call{URL: api.URL + "/payments", Body: []byte(invoice)})
	}
	for range 2 {
		answer, err := pay(context.Background(), "invoice-42")
		fmt.Println(answer.Status, answer.Applied(), err)
	}
	// Output:
	// the API pays
	// 201 true <nil>
	// 201 true <nil>
}

func ExampleWithPublisher() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	store, remove := openShop(ctx)
	defer remove()

	_, err := store.Once(ctx, "shipping", "order-1", func(ctx context.Context, tx *dedupe.Tx) error {
		_, err := tx.Enqueue(ctx, dedupe.Call{Topic: "orders", OrderingKey: "order-1", Body: []byte("shipped")})
		return err
	})
	if err != nil {
		fmt.Println(err)
		return
	}
	publish := func(_ context.Context, _ string, call dedupe.Call) error {
		fmt.Printf("%s: %s\n", call.Topic, call.Body)
		stop()
		return nil
	}

	err = store.Relay(ctx, http.DefaultClient, 24*time.Hour, dedupe.WithPublisher(publish))
	fmt.Println(err)
	// Output:
	// orders: shipped
	// <nil>
}

func ExampleCommitRefusal() {
	store, remove := openShop(context.Background())
	defer remove()

	postTwice(store.Middleware(accountID)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx := r.Context()
		if _, err := dedupe.TxFrom(ctx).ExecContext(ctx, `INSERT INTO orders (item) VALUES ('declined')`); err != nil {
			http.Error(w, "try again", http.StatusInternalServerError)
			return
		}
		dedupe.CommitRefusal(ctx)
		http.Error(w, "card declined", http.StatusPaymentRequired)
	})))
	// Output:
	// 402 replayed="" card declined
	// 402 replayed="true" card declined
}

func ExampleWithRouteTimeout() {
	store, remove := openShop(context.Background())
	defer remove()
	createOrder, transfer := http.NotFoundHandler(), http.NotFoundHandler() // your handlers go here

	once := store.Middleware(accountID)
	strict := store.Middleware(accountID, dedupe.WithRouteTimeout(2*time.Second), dedupe.WithIsolation(sql.LevelSerializable))
	mux := http.NewServeMux()
	mux.Handle("POST /orders", once(createOrder))
	mux.Handle("POST /transfers", strict(transfer))
}

func ExampleStore_SettleSince() {
	ctx := context.Background()
	store, remove := openShop(ctx)
	defer remove()

	firstSent := time.Now().Add(-time.Hour) // as the client reports it

	result, err := store.SettleSince(ctx, "account-1", "5d1f6c0e", firstSent)
	fmt.Println(result.State, err)
	// Output: void <nil>
}

func ExampleStore_CopyKeys() {
	ctx := context.Background()
	oldShard, removeOld := openShop(ctx)
	defer removeOld()
	newShard, removeNew := openShop(ctx)
	defer removeNew()

	keyCount, err := oldShard.CopyKeys(ctx, newShard, "account-1")
	fmt.Println(keyCount, err)
	// Output: 0 <nil>
}

// loadOrders inserts items in batches. After a crash, run it again with the same arguments.
func loadOrders(ctx context.Context, store *dedupe.Store, items []string, batchSize int) error {
	for index, batch := range slices.Collect(slices.Chunk(items, batchSize)) {
		payload, err := json.Marshal(batch)
		if err != nil {
			return err
		}
		_, err = store.Once(ctx, "import-monday", strconv.Itoa(index), func(ctx context.Context, tx *dedupe.Tx) error {
			return insertOrders(ctx, tx, batch)
		}, dedupe.WithPayload(payload))
		if err != nil {
			return err
		}
	}
	return nil
}

func insertOrders(ctx context.Context, tx *dedupe.Tx, items []string) error {
	for _, item := range items {
		if _, err := tx.ExecContext(ctx, `INSERT INTO orders (item) VALUES ($1)`, item); err != nil {
			return err
		}
	}
	return nil
}

func ExampleWithPayload() {
	ctx := context.Background()
	store, remove := openShop(ctx)
	defer remove()

	for _, batchSize := range []int{2, 2, 3} {
		fmt.Println(loadOrders(ctx, store, []string{"tea", "milk", "sugar"}, batchSize))
	}
	// Output:
	// <nil>
	// <nil>
	// dedupe: Once: consumer "import-monday", id "0": the id was already used with another payload
}

// bearerTransport adds token to the requests for origin, such as "https://api.example.com", and to no others.
type bearerTransport struct{ origin, token string }

func (t bearerTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	if strings.EqualFold(req.URL.Scheme+"://"+req.URL.Host, t.origin) {
		req = req.Clone(req.Context())
		req.Header.Set("Authorization", "Bearer "+t.token)
	}
	return http.DefaultTransport.RoundTrip(req)
}
