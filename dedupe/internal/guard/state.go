package guard

import (
	"errors"
	"strings"
)

var errSerializationFailure = errors.New("deadlock or serialization failure")

// A FailureClassifier is a [DriverConn] whose errors have no SQLState method. User code
// gets those errors unchanged, since an ORM may assert their type.
type FailureClassifier interface {
	// IsSerializationFailure is the function of that name, for the driver's errors.
	IsSerializationFailure(err error) bool
}

// IsSerializationFailure reports whether err is a serialization failure or a deadlock.
// Both mean that nothing was committed and that a retry may succeed.
func IsSerializationFailure(err error) bool {
	state := sqlState(err)
	return state == "40001" || state == "40P01" || errors.Is(err, errSerializationFailure)
}

// isRejectedByServer reports whether PostgreSQL definitely rejected a commit, as for a
// deferred constraint. The excluded SQLSTATE classes are connection and server failures,
// which can occur after the commit. Poolers also use them to report a lost server
// connection.
func isRejectedByServer(err error) bool {
	state := sqlState(err)
	for _, indeterminatePrefix := range []string{"08", "40003", "53", "57", "58", "XX"} {
		if strings.HasPrefix(state, indeterminatePrefix) {
			return false
		}
	}
	return state != ""
}

type sqlStateError interface {
	error
	SQLState() string
}

// sqlState returns PostgreSQL's code for err, or "".
func sqlState(err error) string {
	if stateErr, ok := errors.AsType[sqlStateError](err); ok {
		return stateErr.SQLState()
	}
	return ""
}
