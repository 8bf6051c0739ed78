// Package failover knows which origins can substitute for one another, and chooses among them for
// one call. It reads their health from an upstream.Table, and stores none.
package failover

import (
	"errors"
	"fmt"

	"github.com/idemhttp/idem/internal/origin"
)

// A Relation says what two origins have in common.
type Relation uint8

// The relations.
const (
	Unrelated Relation = iota
	Fallbacks          // the same API, with separate data and idempotency keys
	Replicas           // the same data and idempotency keys, as an origin has with itself
)

// A Group lists origins that can substitute for one another, in order of preference.
type Group struct {
	Relation Relation
	Origins  []origin.Origin
}

// ParseGroup returns the group of the origins in texts, as people type them.
func ParseGroup(relation Relation, texts []string) (Group, error) {
	group := Group{Relation: relation}
	var errs error
	for _, text := range texts {
		o, err := origin.Parse(text)
		group.Origins, errs = append(group.Origins, o), errors.Join(errs, err)
	}
	if errs == nil && len(texts) < 2 {
		errs = fmt.Errorf("got %q, need at least two origins, including the one that requests name", texts)
	}
	return group, errs
}

// Groups maps each origin to its group. The nil value has none. It is immutable.
type Groups map[origin.Origin]*Group

// NewGroups returns an error if an origin is listed twice.
func NewGroups(list []Group) (Groups, error) {
	if len(list) == 0 {
		return nil, nil
	}
	groups := Groups{}
	for _, group := range list {
		for _, o := range group.Origins {
			if groups[o] == &group {
				return nil, fmt.Errorf("origin %q is listed twice in one group", o)
			}
			if groups[o] != nil {
				return nil, fmt.Errorf("origin %q is in two groups of replicas or fallbacks", o)
			}
			groups[o] = &group
		}
	}
	return groups, nil
}

// Between returns the relation of a and b.
func (gs Groups) Between(a, b origin.Origin) Relation {
	if a == b {
		return Replicas
	}
	if group := gs[a]; group != nil && group == gs[b] {
		return group.Relation
	}
	return Unrelated
}
