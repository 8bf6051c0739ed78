package sdk

import (
	"context"
	"encoding/json/v2"
	"net/http"

	"github.com/idemhttp/idem"
)

// A Charge is an entry in the ledger.
type Charge struct {
	ID     string `json:"id"`
	Amount int64  `json:"amount"`
}

// ChargeParams holds the parameters of [Client.CreateCharge].
type ChargeParams struct {
	Amount int64 `json:"amount"`

	// Key is the idempotency key: calls with the same Key create one charge. The default is a new
	// key for each call. The ledger scopes keys by access token, so a repeated call fails before
	// sending unless this Client sent Key with its current token.
	Key string `json:"-"`
	// FirstRun asserts that Key has never been sent. It is required for a new Key.
	FirstRun bool `json:"-"`
}

// CreateCharge creates a charge at most once, even if the request is retried.
func (c *Client) CreateCharge(ctx context.Context, p ChargeParams) (Charge, error) {
	var opts []idem.Option
	if p.Key != "" {
		opts = append(opts, idem.WithKey(p.Key))
	}
	if p.FirstRun {
		opts = append(opts, idem.WithFirstRun())
	}
	body, _ := json.Marshal(p) // marshaling an integer field cannot fail
	return sendRequest[Charge](idem.NewContext(ctx, opts...), c, http.MethodPost, "/charges", body)
}

// ListCharges returns the account's charges, oldest first.
func (c *Client) ListCharges(ctx context.Context) ([]Charge, error) {
	return sendRequest[[]Charge](ctx, c, http.MethodGet, "/charges", nil)
}
