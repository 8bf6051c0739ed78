package keys

import (
	"encoding/json/v2"
	"io"
	"net/http"
	"time"
)

const day = 24 * time.Hour

// Stripe covers POST under /v1, where keys are retained for 24 hours, and POST and
// DELETE under /v2, where they are retained for 30 days. A 402 is a decline. The
// OAuth endpoints of connect.stripe.com are not covered.
//
// See https://docs.stripe.com/api/idempotent_requests and
// https://docs.stripe.com/error-low-level.
func Stripe() Contract {
	return Join(
		Custom(API{
			Hosts:        []string{"https://api.stripe.com/v1", "https://files.stripe.com/v1"},
			Methods:      []string{http.MethodPost},
			Retention:    day,
			Declines:     []int{http.StatusPaymentRequired},
			MaxKeyLength: 255,
		}),
		Custom(API{
			Hosts:        []string{"https://api.stripe.com/v2"},
			Methods:      []string{http.MethodPost, http.MethodDelete},
			Retention:    30 * day,
			MaxKeyLength: 255,
		}),
	)
}

// Adyen covers the POST endpoints of the Checkout API, test and live, whose
// specification declares a key. Keys are retained for 7 days. The specifications of the
// classic APIs on the pal hosts declare none, so those are not covered.
//
// An error response is retried only when Adyen marks it transient. Adyen's regions do
// not share keys, so send all attempts of an operation to one region.
//
// See https://docs.adyen.com/development-resources/api-idempotency and
// https://github.com/Adyen/adyen-openapi.
func Adyen() Contract {
	newCheckoutContract := func(host string) Contract {
		api := API{
			Hosts:            []string{host},
			Methods:          []string{http.MethodPost},
			Retention:        7 * day,
			MaxKeyLength:     64,
			RetryHeader:      "Transient-Error",
			RetryOnlyIfAsked: true,
		}
		for _, path := range []string{
			"/applePay/sessions", "/cancels", "/cardDetails", "/donationCampaigns", "/donations", "/forward",
			"/orders", "/orders/cancel", "/originKeys", "/paymentLinks", "/paymentMethods", "/paymentMethods/balance",
			"/payments", "/payments/details", "/payments/*/amountUpdates", "/payments/*/cancels", "/payments/*/captures",
			"/payments/*/refunds", "/payments/*/reversals", "/paypal/updateOrder", "/sessions", "/storedPaymentMethods",
		} {
			api.Paths = append(api.Paths, "/*"+path, "/checkout/*"+path)
		}
		return Custom(api)
	}
	return Join(newCheckoutContract("https://checkout-test.adyen.com"), newCheckoutContract("https://*-checkout-live.adyenpayments.com"))
}

// Mollie covers POST under /v2, where keys are retained for one hour. Mollie
// ignores keys on other methods, and scopes them to the API key or access token.
// A dispute defense accepts a key of at most 64 bytes, so that limit applies under /v2/disputes.
//
// See https://docs.mollie.com/reference/api-idempotency and
// https://docs.mollie.com/reference/create-defense.
func Mollie() Contract {
	api := API{
		Hosts:         []string{"https://api.mollie.com/v2"},
		Methods:       []string{http.MethodPost},
		Retention:     time.Hour,
		PerCredential: true,
	}
	disputes := api
	disputes.Paths, disputes.MaxKeyLength = []string{"/v2/disputes/"}, 64
	return Join(Custom(api), Custom(disputes))
}

// PayPal covers the POST endpoints whose specification declares a PayPal-Request-Id, live
// and in the sandbox. Keys are retained for 3 hours to 30 days, depending on the API. The
// Payments v2 reference states no retention, so it uses the 6 hours of Orders v2. Other
// endpoints, such as invoices and OAuth tokens, are not covered.
//
// See https://developer.paypal.com/api/rest/reference/idempotency and
// https://github.com/paypal/paypal-rest-api-specifications.
func PayPal() Contract {
	newContract := func(retention time.Duration, maxKeyLength int, paths ...string) Contract {
		return Custom(API{
			Hosts:        []string{"https://api-m.paypal.com", "https://api-m.sandbox.paypal.com"},
			Methods:      []string{http.MethodPost},
			Paths:        paths,
			Header:       "PayPal-Request-Id",
			Retention:    retention,
			MaxKeyLength: maxKeyLength,
		})
	}
	const undocumentedLimit = 0
	return Join(
		newContract(6*time.Hour, 108, "/v2/checkout/orders", "/v2/checkout/orders/*/authorize", "/v2/checkout/orders/*/capture"),
		newContract(6*time.Hour, undocumentedLimit, "/v2/payments/authorizations/*/capture", "/v2/payments/authorizations/*/reauthorize",
			"/v2/payments/authorizations/*/void", "/v2/payments/captures/*/refund"),
		newContract(30*day, 1000, "/v1/payments/payouts"),
		newContract(3*day, undocumentedLimit, "/v1/billing/plans", "/v1/billing/subscriptions", "/v1/billing/subscriptions/*/capture", "/v1/catalogs/products"),
		newContract(3*time.Hour, undocumentedLimit, "/v3/vault/payment-tokens", "/v3/vault/setup-tokens", "/v1/payment-experience/web-profiles"),
	)
}

// CheckoutCom covers Checkout.com's payments, the actions on them, payment contexts and
// transfers, live and in the sandbox, with or without a merchant's prefix on the host. Keys
// are retained for 24 hours, unless the account is configured with another retention.
//
// See https://www.checkout.com/docs/developer-resources/api/idempotency.
func CheckoutCom() Contract {
	newContract := func(hosts []string, paths ...string) Contract {
		return Custom(API{Hosts: hosts, Methods: []string{http.MethodPost}, Paths: paths, Header: "Cko-Idempotency-Key", Retention: day})
	}
	return Join(
		newContract([]string{"https://api.checkout.com", "https://*.api.checkout.com", "https://api.sandbox.checkout.com", "https://*.api.sandbox.checkout.com"},
			"/payment-contexts", "/payments", "/payments/*/authorizations", "/payments/*/cancellations",
			"/payments/*/captures", "/payments/*/refunds", "/payments/*/voids"),
		newContract([]string{"https://transfers.checkout.com", "https://transfers.sandbox.checkout.com"}, "/transfers"),
	)
}

// Orb covers POST and PATCH under /v1, where keys are retained for 48 hours.
//
// See https://docs.withorb.com/reference/idempotency.
func Orb() Contract {
	return Custom(API{
		Hosts:        []string{"https://api.withorb.com/v1"},
		Methods:      []string{http.MethodPost, http.MethodPatch},
		Retention:    2 * day,
		MaxKeyLength: 64,
		RetryHeader:  "Transient-Error",
	})
}

// ModernTreasury covers POST under /api, where keys are retained for 24 hours and scoped to the API
// key. A key that is reused on another route returns the first route's response and no error, so give
// each write a unique operation name.
//
// See https://docs.moderntreasury.com/reference/idempotent-requests.
func ModernTreasury() Contract {
	return Custom(API{
		Hosts:         []string{"https://app.moderntreasury.com/api"},
		Methods:       []string{http.MethodPost},
		Retention:     day,
		PerCredential: true,
	})
}

// Lob covers the creation of mail, whose keys are retained for 24 hours. Lob rejects a request
// that also has the query parameter idempotency_key, so pass such a key to idem.WithKey.
//
// See https://github.com/lob/lob-openapi.
func Lob() Contract {
	return Custom(API{
		Hosts:        []string{"https://api.lob.com"},
		Methods:      []string{http.MethodPost},
		Paths:        []string{"/v1/booklets", "/v1/checks", "/v1/letters", "/v1/postcards", "/v1/self_mailers", "/v1/snap_packs"},
		Retention:    day,
		MaxKeyLength: 256,
	})
}

// Moov covers the creation of transfers, refunds and reversals, whose keys never expire. A duplicate
// request receives 409. The outcome is applied if that response contains a transferID or refundID, and
// unknown otherwise.
//
// See https://docs.moov.io/guides/money-movement/idempotency.
func Moov() Contract {
	return Custom(API{
		Hosts:        []string{"https://api.moov.io"},
		Methods:      []string{http.MethodPost},
		Paths:        []string{"/accounts/*/transfers", "/accounts/*/transfers/*/refunds", "/accounts/*/transfers/*/reversals"},
		Header:       "X-Idempotency-Key",
		Retention:    100 * 365 * day,
		MaxKeyLength: 36,
		Interpret:    interpretMoovConflict,
	})
}

func interpretMoovConflict(resp *http.Response) Meaning {
	var resource struct {
		TransferID string `json:"transferID"`
		RefundID   string `json:"refundID"`
	}
	if resp.StatusCode == http.StatusConflict && json.UnmarshalRead(io.LimitReader(resp.Body, 1<<20), &resource) == nil &&
		(resource.TransferID != "" || resource.RefundID != "") {
		return Applied
	}
	return Usual
}
