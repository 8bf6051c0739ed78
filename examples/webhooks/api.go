package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"net/http"
	"time"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/examples/internal/service"
)

const schema = `
	CREATE TABLE endpoints (
		account TEXT NOT NULL PRIMARY KEY,
		url     TEXT NOT NULL,
		secret  BYTEA NOT NULL
	);
	CREATE TABLE payments (
		id      TEXT NOT NULL PRIMARY KEY,
		account TEXT NOT NULL,
		amount  BIGINT NOT NULL,
		state   TEXT NOT NULL
	)`

type payment struct {
	ID     string `json:"id"`
	Amount int64  `json:"amount"`
	State  string `json:"state"` // pending, succeeded or failed
}

type chargeRequest struct {
	Payment string `json:"payment"`
	Amount  int64  `json:"amount"`
}

type api struct {
	store      *dedupe.Store
	chargesURL string
}

func newAPI(store *dedupe.Store, chargesURL string) *api {
	store.HandleAnswers("charged", handleChargeResponse)
	return &api{store: store, chargesURL: chargesURL}
}

func (a *api) newHandler() http.Handler {
	deduplicate := a.store.Middleware(service.GetAccountID)
	mux := http.NewServeMux()
	mux.HandleFunc("PUT /endpoint", a.putEndpoint)
	mux.Handle("POST /payments", deduplicate(http.HandlerFunc(a.postPayment)))
	return service.RequireAuthentication(mux)
}

func (a *api) postPayment(w http.ResponseWriter, r *http.Request) {
	amount, ok := service.ReadAmount(w, r)
	if !ok {
		return
	}
	p := payment{ID: "pay_" + rand.Text(), Amount: amount, State: "pending"}
	if err := a.createPayment(r.Context(), service.GetAccountID(r), p); err != nil {
		service.WriteDatabaseError(w, err)
		return
	}
	service.WriteJSON(w, http.StatusAccepted, p)
}

// createPayment inserts p and enqueues its charge request in the same transaction.
func (a *api) createPayment(ctx context.Context, account string, p payment) error {
	body, err := json.Marshal(chargeRequest{Payment: p.ID, Amount: p.Amount})
	if err != nil {
		return err
	}
	tx := dedupe.TxFrom(ctx)
	_, err = tx.ExecContext(ctx, `INSERT INTO payments (id, account, amount, state) VALUES ($1, $2, $3, $4)`,
		p.ID, account, p.Amount, p.State)
	if err != nil {
		return err
	}
	_, err = tx.Enqueue(ctx, dedupe.Call{
		Queue:    paymentQueue,
		URL:      a.chargesURL,
		Header:   http.Header{"Content-Type": {"application/json"}},
		Body:     body,
		OnAnswer: "charged",
		State:    []byte(p.ID),
		Declines: []int{http.StatusPaymentRequired},
	})
	return err
}

// handleChargeResponse stores the provider's final response and enqueues the customer's webhook in
// the same transaction.
func handleChargeResponse(ctx context.Context, tx *dedupe.Tx, call dedupe.Call, response dedupe.Answer) error {
	p := payment{ID: string(call.State), State: "failed"}
	var charge struct{ ID string }
	switch {
	case response.Applied() && json.Unmarshal(response.Body, &charge) == nil && charge.ID != "":
		p.State = "succeeded"
	case response.Applied(), response.Status == http.StatusUnauthorized:
		return dedupe.ErrAskAgain // a maintenance page, or an expired credential
	}
	var account string
	err := tx.QueryRowContext(ctx, `UPDATE payments SET state = $2 WHERE id = $1 RETURNING account, amount`,
		p.ID, p.State).Scan(&account, &p.Amount)
	if err != nil {
		return err
	}
	return enqueueWebhook(ctx, tx, account, event{Type: "payment." + p.State, Timestamp: time.Now().UTC(), Data: p})
}
