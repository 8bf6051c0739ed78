package mysql

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"time"

	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

// sessionTimeouts lists the variables, in seconds, that make the server release the key of a
// process that has crashed or hangs. MySQL has no transaction-scoped settings, so a session keeps
// their original values in user variables until they are restored.
type sessionTimeouts []string

func newSessionTimeouts(isMariaDB bool) sessionTimeouts {
	names := sessionTimeouts{"wait_timeout", "net_read_timeout", "net_write_timeout", "innodb_lock_wait_timeout", "lock_wait_timeout"}
	if isMariaDB {
		return append(names, "max_statement_time")
	}
	return append(names, "max_execution_time") // applies only to SELECT
}

// buildApply returns a statement that lowers each variable to seconds. isSaved means that the session has saved their values.
func (t sessionTimeouts) buildApply(seconds int64, isSaved bool) string {
	var assignments []string
	for _, name := range t {
		original := "@dedupe_" + name
		if !isSaved {
			assignments = append(assignments, original+" = @@SESSION."+name)
			original = "@@SESSION." + name
		}
		var value string
		switch name {
		case "wait_timeout": // a shorter one would abort a handler between two statements
			value = fmt.Sprint(seconds)
		case "max_statement_time": // 0 is no limit
			value = fmt.Sprintf("IF(%[1]s BETWEEN 0.000001 AND %[2]d, %[1]s, %[2]d)", original, seconds)
		case "max_execution_time": // in milliseconds, and 0 is no limit
			value = fmt.Sprintf("CAST(IF(%[1]s BETWEEN 1 AND %[2]d, %[1]s, %[2]d) AS UNSIGNED)", original, seconds*1000)
		default:
			value = fmt.Sprintf("CAST(LEAST(%s, %d) AS UNSIGNED)", original, seconds)
		}
		assignments = append(assignments, "SESSION "+name+" = "+value)
	}
	return "SET " + strings.Join(assignments, ", ")
}

func (t sessionTimeouts) buildRestore() string {
	var assignments []string
	for _, name := range t {
		assignments = append(assignments, "SESSION "+name+" = @dedupe_"+name)
	}
	return "SET " + strings.Join(assignments, ", ")
}

// applyTimeouts sets the session's timeouts for a transaction that ends at ctx's deadline. It sends
// nothing if the previous transaction had the same ones. It also takes the lock for a [terminator].
func (c *xaConn) applyTimeouts(ctx context.Context) error {
	seconds := int64((sqlstore.ComputeServerTimeout(ctx) + time.Second - 1) / time.Second)
	if seconds == c.timeoutSeconds {
		return nil
	}
	statement := c.connector.timeouts.buildApply(seconds, c.lockName != "")
	if c.lockName == "" {
		c.lockName = "dedupe_" + rand.Text()
		statement += ", @dedupe_lock = GET_LOCK('" + c.lockName + "', 0)"
	}
	c.timeoutSeconds = seconds
	return c.exec(ctx, statement)
}

// restoreTimeouts undoes applyTimeouts, or disconnects.
func (c *xaConn) restoreTimeouts(ctx context.Context) {
	if c.lockName == "" || c.isDisconnected {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if c.exec(ctx, c.connector.timeouts.buildRestore()+", @dedupe_lock = RELEASE_LOCK('"+c.lockName+"')") != nil {
		c.disconnect()
	}
	c.timeoutSeconds, c.lockName = 0, ""
}
