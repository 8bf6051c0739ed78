package sqlstore

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/idemhttp/idem/dedupe/internal/guard"
)

// A Dialect holds the SQL that differs between databases.
type Dialect struct {
	// Migrations[i] takes the schema from version i to version i+1.
	Migrations []string

	// HasSchema is a query for whether the table dedupe_schema exists.
	HasSchema string

	// LockSchema makes other migrating transactions wait for this one. It is
	// empty where beginning a transaction does that already.
	LockSchema string

	// Now is an expression for the database's clock, in Unix milliseconds.
	// One clock serves every process, so a skewed host cannot expire a key early.
	Now string

	// SetTimeouts is a statement that makes the database abort the transaction if it is
	// idle, or one of its statements runs, for $1 milliseconds.
	SetTimeouts string

	// TryLock is a condition that acquires the advisory lock $6 for the transaction without
	// blocking, and applies SetTimeouts with $7 milliseconds. Both are empty for a database
	// with a single writer.
	TryLock string

	// Returning is the RETURNING clause of an insert with TryLock. The driver reads its result.
	Returning string

	// ConfirmDurable makes its transaction's commit wait until the key with id $1 is as
	// durable as a new commit would be. It is empty if every visible row is durable.
	ConfirmDurable string

	// SkipLocked is the clause that makes a SELECT lock its rows and skip those already locked.
	SkipLocked string

	// InSubquery is a format for comparing a column with the rows of a subquery, which runs once.
	InSubquery string

	// UnnestJSON is the table-valued function that expands a JSON array of strings into the column value.
	UnnestJSON string

	// PreferIndexes makes the rest of a transaction use indexes, whatever the
	// statistics say, until ResetPlanner. Both are empty where that is so anyway.
	PreferIndexes, ResetPlanner string

	// The next three default to standard SQL. BigInt is the type for CAST. MinWhere is a format for the
	// minimum of a column among the rows that meet a condition. Lower is a format for text in lower case.
	BigInt, MinWhere, Lower string

	// HasPositionalParameters is set when the driver takes "?" instead of $1.
	HasPositionalParameters bool

	// Prepare is set when the driver has no statement cache of its own.
	Prepare bool
}

// Expand replaces the names in braces in query with their SQL.
func (d *Dialect) Expand(query string) string {
	return strings.NewReplacer("{now}", d.Now, "{skip locked}", d.SkipLocked, "{unnest}", d.UnnestJSON,
		"{bigint}", cmp.Or(d.BigInt, "BIGINT")).Replace(query)
}

func (d *Dialect) buildIn(subquery string) string { return fmt.Sprintf(d.InSubquery, subquery) }

func (d *Dialect) buildMinWhere(column, condition string) string {
	return fmt.Sprintf(cmp.Or(d.MinWhere, `MIN(%s) FILTER (WHERE %s)`), column, condition)
}

func (d *Dialect) buildLower(text string) string {
	return fmt.Sprintf(cmp.Or(d.Lower, `lower(%s)`), text)
}

// Bind returns query and args in the driver's parameter syntax. Each "$" in query must start a
// parameter. With no args it converts only the SQL.
func (d *Dialect) Bind(query string, args ...any) guard.Statement {
	if !d.HasPositionalParameters {
		return guard.Statement{SQL: query, Args: args}
	}
	var statement guard.Statement
	parts := strings.Split(query, "$")
	for i := 1; i < len(parts); i++ {
		rest := strings.TrimLeft(parts[i], "0123456789")
		if number, _ := strconv.Atoi(parts[i][:len(parts[i])-len(rest)]); len(args) > 0 {
			statement.Args = append(statement.Args, args[number-1])
		}
		parts[i] = rest
	}
	statement.SQL = strings.Join(parts, "?")
	return statement
}

// AppendParameters appends values to args, and returns a comma-separated list of their parameters.
func AppendParameters[T any](args []any, values []T) (list string, _ []any) {
	parameters := make([]string, len(values))
	for i, value := range values {
		args = append(args, value)
		parameters[i] = "$" + strconv.Itoa(len(args))
	}
	return strings.Join(parameters, ", "), args
}
