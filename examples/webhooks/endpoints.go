package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/examples/internal/service"
)

const maxEndpointRequestBytes = 4096

// hostPattern matches an ASCII host and port within the outbox's limit of 255 bytes. Checking at
// registration ensures that Enqueue cannot reject the URL in the transaction of a payment.
var hostPattern = regexp.MustCompile(`^[[:graph:]]{1,255}$`)

type endpoint struct {
	URL    string `json:"url"`
	Secret string `json:"secret"`
}

// An event is a webhook payload, in the structure that Standard Webhooks recommends.
type event struct {
	Type      string    `json:"type"`
	Timestamp time.Time `json:"timestamp"` // of the event, not of the attempt
	Data      payment   `json:"data"`
}

// putEndpoint sets the account's webhook URL. The first request generates the secret, and later
// ones return the same secret.
func (a *api) putEndpoint(w http.ResponseWriter, r *http.Request) {
	endpointURL, ok := readEndpointURL(w, r)
	if !ok {
		service.WriteProblem(w, http.StatusBadRequest,
			`Send an http or https URL with an ASCII host, in at most 4096 bytes, as in {"url": "https://example.com/webhooks"}.`)
		return
	}
	var secret signingSecret
	err := a.store.DB().QueryRowContext(r.Context(), `
		INSERT INTO endpoints (account, url, secret) VALUES ($1, $2, $3)
		ON CONFLICT (account) DO UPDATE SET url = excluded.url RETURNING secret`,
		service.GetAccountID(r), endpointURL, []byte(generateSecret())).Scan((*[]byte)(&secret))
	if err != nil {
		service.WriteDatabaseError(w, err)
		return
	}
	w.Header().Set("Cache-Control", "no-store")
	service.WriteJSON(w, http.StatusOK, endpoint{URL: endpointURL, Secret: secret.encode()})
}

func readEndpointURL(w http.ResponseWriter, r *http.Request) (endpointURL string, ok bool) {
	var request struct{ URL string }
	if json.NewDecoder(http.MaxBytesReader(w, r.Body, maxEndpointRequestBytes)).Decode(&request) != nil {
		return "", false
	}
	u, err := url.Parse(strings.TrimSpace(request.URL))
	if err != nil {
		return "", false
	}
	return u.String(), service.IsHTTPURL(u.String()) && hostPattern.MatchString(u.Host)
}

func (a *api) getSecret(ctx context.Context, account string) (signingSecret, error) {
	var secret []byte
	err := a.store.ReadDB().QueryRowContext(ctx, `SELECT secret FROM endpoints WHERE account = $1`, account).Scan(&secret)
	return secret, err
}

// enqueueWebhook enqueues e for the account's endpoint. It does nothing if the account has none.
func enqueueWebhook(ctx context.Context, tx *dedupe.Tx, account string, e event) error {
	var endpointURL string
	err := tx.QueryRowContext(ctx, `SELECT url FROM endpoints WHERE account = $1`, account).Scan(&endpointURL)
	if errors.Is(err, sql.ErrNoRows) {
		return nil
	}
	if err != nil {
		return err
	}
	body, err := json.Marshal(e)
	if err != nil {
		return err
	}
	_, err = tx.Enqueue(ctx, dedupe.Call{
		Queue:  webhookQueue,
		URL:    endpointURL,
		Header: http.Header{"Content-Type": {"application/json"}, accountHeader: {account}},
		Body:   body,
	})
	return err
}
