// Package keys generates idempotency keys and describes which servers honor them.
//
// A [Contract] comes from a preset such as [Stripe], from [Custom], or from idem.KeysHonoredBy. [Join]
// combines several for one client. [Random] and [Derive] also generate IDs for resources that a client
// creates with PUT.
package keys

import (
	"crypto/rand"
	"strconv"

	"github.com/google/uuid"
)

// Random returns a new version 4 UUID.
func Random() string {
	// uuid.New reads a global source, which any package can make deterministic with
	// uuid.SetRand. Two processes would then send different writes under one key.
	return uuid.Must(uuid.NewRandomFromReader(rand.Reader)).String()
}

var namespace = uuid.MustParse("9d1c6f0e-5b7a-4c38-8e42-3f6a1d0b7c95")

// Derive returns a deterministic UUID for the parts of name. The result is the same on every machine
// and in every release, and differs for ("ab", "c") and ("a", "bc").
//
// It is the version 5 UUID, in namespace 9d1c6f0e-5b7a-4c38-8e42-3f6a1d0b7c95, of the parts encoded as
// netstrings: "6:charge,2:42," for ("charge", "42"). Lengths are in bytes, and parts are not trimmed
// or case-folded.
func Derive(name ...string) string {
	var netstrings []byte
	for _, part := range name {
		netstrings = strconv.AppendInt(netstrings, int64(len(part)), 10)
		netstrings = append(netstrings, ':')
		netstrings = append(netstrings, part...)
		netstrings = append(netstrings, ',')
	}
	return uuid.NewSHA1(namespace, netstrings).String()
}
