package guard

import "strconv"

// A Savepoint holds the statements for one savepoint.
type Savepoint struct{ Create, Rollback, Release string }

// NewSavepoint returns the savepoint for a nesting depth, from 1. Each depth has its own
// name, because in MySQL a savepoint deletes an earlier one with the same name.
func NewSavepoint(depth int) Savepoint {
	savepoint := "SAVEPOINT dedupe"
	if depth > 1 {
		savepoint += "_depth_" + strconv.Itoa(depth)
	}
	return Savepoint{Create: savepoint, Rollback: "ROLLBACK TO " + savepoint, Release: "RELEASE " + savepoint}
}
