package oteldedupe

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
)

const topicPrefix = "topic:"

var defaultPorts = map[string]string{"http": "80", "https": "443"}

// A destination is the normal form of dedupe.Attempt.Destination: a topic or an origin.
type destination struct {
	topic        string
	scheme, host string
	port         int
}

func parseDestination(text string) (d destination, ok bool) {
	text = strings.TrimSpace(text)
	if topic, isTopic := strings.CutPrefix(text, topicPrefix); isTopic {
		return destination{topic: strings.TrimSpace(topic)}, topic != ""
	}
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || defaultPorts[u.Scheme] == "" {
		return destination{}, false
	}
	port, err := strconv.Atoi(cmp.Or(u.Port(), defaultPorts[u.Scheme]))
	return destination{scheme: u.Scheme, host: strings.ToLower(u.Hostname()), port: port}, err == nil
}

func (d destination) toAttributes() []attribute.KeyValue {
	if d.topic != "" {
		return []attribute.KeyValue{semconv.MessagingDestinationName(d.topic)}
	}
	return []attribute.KeyValue{semconv.ServerAddress(d.host), semconv.ServerPort(d.port)}
}

// A destinationAllowlist holds the attributes of the destinations that have their own series.
type destinationAllowlist map[destination][]attribute.KeyValue

// newDestinationAllowlist returns the valid destinations, and an error for each invalid one.
func newDestinationAllowlist(destinations []string) (destinationAllowlist, error) {
	allowlist := destinationAllowlist{}
	var errs []error
	for index, text := range destinations {
		if d, ok := parseDestination(text); ok {
			allowlist[d] = d.toAttributes()
		} else { // text is omitted, because a URL may contain a credential
			errs = append(errs, fmt.Errorf(`oteldedupe: WithDestinations: the destination at index %d is neither an http or https URL nor "topic:name"`, index))
		}
	}
	return allowlist, errors.Join(errs...)
}

// getAttributes returns nil for a destination that is not in the allowlist.
func (l destinationAllowlist) getAttributes(text string) []attribute.KeyValue {
	if d, ok := parseDestination(text); ok {
		return l[d]
	}
	return nil
}
