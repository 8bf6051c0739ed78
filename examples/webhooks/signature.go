package main

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// accountHeader identifies the customer of a stored call to signingTransport. It is not sent.
const accountHeader = "Internal-Account"

// A signingSecret is a customer's HMAC key.
type signingSecret []byte

func generateSecret() signingSecret {
	secret := make(signingSecret, 32)
	rand.Read(secret)
	return secret
}

// encode returns the format that Standard Webhooks libraries accept.
func (s signingSecret) encode() string { return "whsec_" + base64.StdEncoding.EncodeToString(s) }

// A signingTransport adds the Standard Webhooks headers. It runs for each attempt, so a retry has a
// current timestamp, and the outbox stores no secret or signature.
type signingTransport struct {
	base      http.RoundTripper
	getSecret func(ctx context.Context, account string) (signingSecret, error)
}

func (t signingTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	signed, err := t.signRequest(req)
	if err != nil {
		req.Body.Close()
		return nil, fmt.Errorf("sign webhook: %w", err)
	}
	return t.base.RoundTrip(signed)
}

// signRequest returns a signed copy of req, which must have a body.
func (t signingTransport) signRequest(req *http.Request) (*http.Request, error) {
	secret, err := t.getSecret(req.Context(), req.Header.Get(accountHeader))
	if err != nil {
		return nil, err
	}
	body, err := req.GetBody()
	if err != nil {
		return nil, err
	}
	defer body.Close()

	id := req.Header.Get("Idempotency-Key") // the call's ID, which is the same in every attempt
	timestamp := strconv.FormatInt(time.Now().Unix(), 10)
	mac := hmac.New(sha256.New, secret)
	if _, err := io.Copy(mac, io.MultiReader(strings.NewReader(id+"."+timestamp+"."), body)); err != nil {
		return nil, err
	}

	signed := req.Clone(req.Context())
	signed.Header.Del(accountHeader)
	signed.Header.Set("Webhook-Id", id)
	signed.Header.Set("Webhook-Timestamp", timestamp)
	signed.Header.Set("Webhook-Signature", "v1,"+base64.StdEncoding.EncodeToString(mac.Sum(nil)))
	return signed, nil
}
