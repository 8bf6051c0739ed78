package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/idemhttp/idem"
)

// runCheckout creates an order for cart, pays for it and sends a receipt. It persists no state:
// after a crash, call it again within the shop's key retention. The response of a completed step is
// replayed, so the next step sends the same IDs as before.
func runCheckout(ctx context.Context, shopURL, cart string, out io.Writer) error {
	w := workflow{client: idem.NewClient(idem.KeysHonoredBy(shopURL)), shopURL: shopURL, out: out}
	checkoutCtx := idem.NewContext(ctx, idem.WithOperation("checkout", cart))

	order, err := w.runStep(checkoutCtx, "order", url.Values{"cart": {cart}})
	if err != nil {
		return err
	}
	payment, err := w.runStep(checkoutCtx, "pay", url.Values{"order": {order}})
	if err != nil {
		return err
	}
	_, err = w.runStep(checkoutCtx, "mail", url.Values{"order": {order}, "payment": {payment}})
	return err
}

type workflow struct {
	client  *http.Client
	shopURL string
	out     io.Writer
}

// runStep sends one write and returns the ID of the created resource. name is appended to the
// operation name in ctx, so the key is derived from ("checkout", cart, name).
func (w workflow) runStep(ctx context.Context, name string, form url.Values) (string, error) {
	stepCtx := idem.NewContext(ctx, idem.WithOperation(name))
	req, err := http.NewRequestWithContext(stepCtx, http.MethodPost, w.shopURL+"/"+name, strings.NewReader(form.Encode()))
	if err != nil {
		return "", err
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	resp, err := w.client.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusCreated {
		return "", fmt.Errorf("%s: the shop returned %s", name, resp.Status)
	}
	id, err := io.ReadAll(resp.Body)
	if err != nil {
		return "", err
	}
	fmt.Fprintf(w.out, "%-5s %s replayed=%t\n", name, id, idem.Inspect(resp, nil).Replayed)
	return string(id), nil
}
