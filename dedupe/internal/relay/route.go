package relay

import (
	"crypto/sha256"
	"encoding/binary"
	"strconv"
	"strings"
)

const (
	// TopicPrefix starts the receiver of a call that has a topic.
	TopicPrefix = "topic:"

	// urlBucketCount bounds the routes of a host, and so the cost of a poll, when URLs contain ids.
	urlBucketCount = 1024
)

// A Route names a partition of the outbox that is leased in FIFO order. It is
// stored in the column lane, in this format:
//
//	receiver [" " URL bucket] ["\n" response handler ["\t" queue]]
//
// A relay of schema version 2 reads everything after "\n" as the name of a handler. No
// registered name contains a tab, so it skips the routes that have the queue part.
type Route string

// RouteParts holds the properties of a call that determine its [Route].
type RouteParts struct {
	Receiver  string // "scheme://host[:port]", or TopicPrefix and the topic
	URL       string // empty for a topic
	Handler   string
	Queue     string
	IsDelayed bool
}

// NewRoute returns the route of a call.
func NewRoute(parts RouteParts) Route {
	route := parts.Receiver
	if parts.URL != "" {
		hash := sha256.Sum256([]byte(parts.URL))
		route += " " + strconv.Itoa(int(binary.BigEndian.Uint16(hash[:])%urlBucketCount))
	}
	switch {
	case parts.Queue != "" || parts.IsDelayed:
		route += "\n" + parts.Handler + "\t" + parts.Queue
	case parts.Handler != "":
		route += "\n" + parts.Handler
	}
	return Route(route)
}

// A destinationKey identifies the routes that share a concurrency limit.
type destinationKey struct{ receiver, handler string }

func (r Route) parse() (key destinationKey, queue string) {
	receiver, suffix, _ := strings.Cut(string(r), "\n")
	if !strings.HasPrefix(receiver, TopicPrefix) {
		receiver, _, _ = strings.Cut(receiver, " ")
	}
	handler, queue, _ := strings.Cut(suffix, "\t")
	return destinationKey{receiver, handler}, queue
}

// A CallKind distinguishes HTTP calls from published messages. The values are stored.
type CallKind string

const (
	httpCall  CallKind = "http"
	topicCall CallKind = "topic"
)

func (k destinationKey) callKind() CallKind {
	if strings.HasPrefix(k.receiver, TopicPrefix) {
		return topicCall
	}
	return httpCall
}
