package dedupe

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"golang.org/x/net/http/httpguts"

	"github.com/idemhttp/idem/dedupe/internal/relay"
)

const (
	maxCallBytes = relay.MaxBodyBytes
	maxNameBytes = 255
)

// A Call is an HTTP request, or a message, for the outbox. It is stored in
// plaintext, so let the relay's client add any credentials, each for its own origin.
type Call struct {
	Method string // POST if empty
	URL    string
	Header http.Header // at most 16 KiB, and without an Idempotency-Key
	Body   []byte      // at most 1 MiB

	// Topic replaces URL for a call that goes to the function given
	// to [WithPublisher].
	Topic string

	// Queue selects the relay that sends the call; see [WithQueue]. It is
	// case-insensitive, and "" is the default queue.
	Queue string

	// NotBefore, if set, delays the first attempt until that time by the
	// database's clock. The retention starts with the first attempt.
	NotBefore time.Time

	// OrderingKey, if set, blocks the call until those that committed
	// earlier with the same key are delivered or discarded. Transactions that
	// enqueue with the same key wait for each other.
	OrderingKey string

	// OnAnswer names the function that gets the final response; see [Store.HandleAnswers].
	OnAnswer string

	// State is stored for that function, and is not sent. The limit is 1 MiB.
	State []byte

	// Declines lists the 4xx statuses that come from the operation itself, such
	// as 402 for a declined card. They prove that no attempt was applied. After
	// a lost response or a crash, any other rejection is final only if it is marked Idempotent-Replayed.
	Declines []int
}

func (c Call) normalize() Call {
	for _, text := range []*string{&c.Method, &c.URL, &c.Topic, &c.OrderingKey, &c.OnAnswer} {
		*text = strings.TrimSpace(*text)
	}
	c.Queue = normalizeQueue(c.Queue)
	c.Method = strings.ToUpper(cmp.Or(c.Method, http.MethodPost))
	return c
}

func normalizeQueue(name string) string { return strings.ToLower(strings.TrimSpace(name)) }

// validate returns an error for a call that no relay could send, and otherwise its route.
func (c Call) validate(ctx context.Context) (relay.Route, error) {
	switch {
	case len(c.Body) > maxCallBytes:
		return "", newSizeError("the body", len(c.Body), maxCallBytes)
	case len(c.State) > maxCallBytes:
		return "", newSizeError("the state", len(c.State), maxCallBytes)
	case slices.ContainsFunc(c.Declines, func(status int) bool { return status/100 != 4 }):
		return "", fmt.Errorf("the declines %v are not all 4xx", c.Declines)
	case c.NotBefore.Year() > 9999:
		return "", fmt.Errorf("NotBefore is in the year %d, and the limit is 9999", c.NotBefore.Year())
	case c.Topic != "" && c.URL != "":
		return "", errors.New("the call has both a URL and a topic")
	}
	if err := cmp.Or(checkName("the topic", c.Topic), checkName("the ordering key", c.OrderingKey), checkName("the queue", c.Queue)); err != nil {
		return "", err
	}
	if c.Topic != "" {
		return c.buildRoute(relay.TopicPrefix + c.Topic), nil
	}

	req, err := c.toRequest().Build(ctx)
	switch {
	case err != nil:
		return "", err
	case req.URL.Scheme != "http" && req.URL.Scheme != "https" || req.URL.Hostname() == "":
		return "", errors.New("the URL needs http:// or https:// and a host")
	case req.Header[keyHeader] != nil:
		return "", fmt.Errorf("the header has an %s, which the relay sets itself", keyHeader)
	}
	for name, values := range req.Header {
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(strings.Join(values, "")) {
			return "", fmt.Errorf("header %q has an invalid name or value", name)
		}
	}
	return c.buildRoute(req.URL.Scheme + "://" + strings.ToLower(req.URL.Host)), checkName("the host", req.URL.Host)
}

// checkName returns an error, which starts with field, if name is invalid for an indexed text column.
func checkName(field, name string) error {
	switch {
	case len(name) > maxNameBytes:
		return newSizeError(field, len(name), maxNameBytes)
	case !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl):
		return fmt.Errorf("%s has a control character or is not UTF-8", field)
	}
	return nil
}

func newSizeError(field string, byteCount, limit int) error {
	return fmt.Errorf("%s has %d bytes, and the limit is %d", field, byteCount, limit)
}

func (c Call) toRequest() relay.Request {
	return relay.Request{Method: c.Method, URL: c.URL, Header: c.Header, Body: c.Body, Declines: c.Declines}
}

func (c Call) buildRoute(receiver string) relay.Route {
	return relay.NewRoute(relay.RouteParts{Receiver: receiver, URL: c.URL, Handler: c.OnAnswer, Queue: c.Queue, IsDelayed: !c.NotBefore.IsZero()})
}
