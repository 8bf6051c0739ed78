package operation

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"

	"github.com/idemhttp/idem/internal/origin"
	"github.com/idemhttp/idem/internal/replay"
	"github.com/idemhttp/idem/keys"
)

// ErrReused rejects a second, different write under one name.
var ErrReused = errors.New("not sent, since another write has this operation's name or key; give each step its own WithOperation or WithKey")

// A Name names an operation, and records the one write made under it. A second
// write with the same key would get the first one's response or be rejected,
// and so be lost. It is safe for concurrent use.
type Name struct {
	outer     *Name    // the enclosing name, or nil
	parts     []string // of the whole name, from which inner names derive their keys
	firstPart string   // of the parts that this name added; empty for a key of the caller's
	key       string
	err       error // fails every write under the name

	mu    sync.Mutex
	first *fingerprint

	sends sendLog
}

// Add returns the name that has parts after those of n, which may be nil.
//
// A loop that assigns each iteration's context to the same variable nests its names, so a key
// would depend on where the loop started. Add detects that by a repeated first part.
func (n *Name) Add(parts ...string) *Name {
	for enclosing := n; enclosing != nil; enclosing = enclosing.outer {
		if enclosing.firstPart == parts[0] {
			name := enclosing.outer.Add(parts...)
			name.err = fmt.Errorf("not sent, since WithOperation(%q, ...) is inside another name that starts with %[1]q, "+
				"so its key would depend on earlier iterations of a loop; derive each context from the parent, and do not assign it to ctx", parts[0])
			return name
		}
	}
	name := n.nest(parts...)
	name.firstPart, name.key = parts[0], keys.Derive(name.parts...)
	return name
}

// WithKey returns the name of a write that has key in place of a derived one. The key is
// a part of the names inside it, and replaces a key that directly encloses it.
func (n *Name) WithKey(key string) *Name {
	if n != nil && n.firstPart == "" {
		n = n.outer
	}
	name := n.nest(key)
	name.key = key
	return name
}

func (n *Name) nest(parts ...string) *Name {
	if n == nil {
		return &Name{parts: parts}
	}
	return &Name{outer: n, parts: slices.Concat(n.parts, parts), err: n.err}
}

// Key returns the name's key.
func (n *Name) Key() string { return n.key }

// summarizeSends returns the zero value for a nil n.
func (n *Name) summarizeSends() sendSummary {
	if n == nil {
		return sendSummary{}
	}
	return n.sends.summarize()
}

// Claim returns an error unless req is the name's first write, or is identical to it.
func (n *Name) Claim(ctx context.Context, req *http.Request, body *replay.Body) error {
	if n.err != nil {
		return n.err
	}
	current := &fingerprint{target: req.Method + " " + origin.Of(req.URL).String() + req.URL.RequestURI()}

	n.mu.Lock()
	defer n.mu.Unlock()
	first := n.first
	switch {
	case first == nil && body.WrapOneShot(current.wrapStream):
		n.first = current // reading a stream ahead would delay it
		return nil
	case first == nil:
		first = &fingerprint{target: current.target}
	case !first.isComparableWith(current.target):
		return ErrReused
	}

	preview := body.Preview(ctx)
	defer preview.Close()
	isSame, err := current.readAndCompare(preview.OpenLazily(), first)
	switch {
	case errors.Is(err, replay.ErrOverLimit):
		return fmt.Errorf("%w; if it is the same write, it cannot be compared: %w", ErrReused, err)
	case err != nil:
		return fmt.Errorf("reading the request body: %w", err)
	case !isSame:
		return ErrReused
	}
	n.first = current
	return nil
}
