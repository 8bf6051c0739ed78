package sqlstore

import (
	"strconv"
	"strings"

	"github.com/idemhttp/idem/dedupe/internal/backend"
)

var likeEscaper = strings.NewReplacer("!", "!!", "%", "!%", "_", "!_")

// ApplyFilter appends f's conditions to query and their values to args, and orders the calls oldest first.
func (d *Dialect) ApplyFilter(f backend.CallFilter, query string, args ...any) (string, []any) {
	bind := func(value any) (placeholder string) {
		args = append(args, value)
		return "$" + strconv.Itoa(len(args))
	}
	matchLowerCase := func(column, pattern string) string {
		return ` AND ` + d.buildLower(column) + ` LIKE ` + d.buildLower(bind(pattern)) + ` ESCAPE '!'`
	}
	switch {
	case f.IsDeadLetter == nil:
	case *f.IsDeadLetter:
		query += ` AND due_at IS NULL`
	default:
		query += ` AND due_at IS NOT NULL`
	}
	if len(f.Queues) > 0 {
		var list string
		list, args = AppendParameters(args, f.Queues)
		query += ` AND queue IN (` + list + `)`
	}
	if f.Topic != nil {
		query += ` AND topic <> '' AND topic = ` + bind(*f.Topic)
	}
	if f.OrderingKey != nil {
		query += ` AND ordering_key <> '' AND ordering_key = ` + bind(*f.OrderingKey)
	}
	if f.Caller != nil {
		query += ` AND caller = ` + bind(f.Caller)
	}
	if f.URLPrefix != "" {
		query += matchLowerCase(`url`, likeEscaper.Replace(f.URLPrefix)+"%")
	}
	if f.ErrorContains != "" {
		query += matchLowerCase(`last_error`, "%"+likeEscaper.Replace(f.ErrorContains)+"%")
	}
	if !f.CreatedSince.IsZero() {
		query += ` AND created_at >= ` + bind(f.CreatedSince.UnixMilli())
	}
	if !f.CreatedBefore.IsZero() {
		query += ` AND created_at < ` + bind(f.CreatedBefore.UnixMilli())
	}
	return query + ` ORDER BY created_at, position, id`, args
}
