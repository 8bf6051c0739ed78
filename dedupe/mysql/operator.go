package mysql

import (
	"context"

	"github.com/idemhttp/idem/dedupe/internal/backend"
	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

// operatorStore overrides the methods of [sqlstore.Operator] whose SQL is not valid in MySQL.
type operatorStore struct{ *sqlstore.Operator }

func (o operatorStore) ListCalls(ctx context.Context, ids []string, filter backend.CallFilter) ([]*backend.CallState, error) {
	list, args := sqlstore.AppendParameters(nil, ids)
	query, args := o.ApplyFilter(filter, o.Expand(`SELECT `+sqlstore.CallStateColumns+` FROM dedupe_outbox WHERE id IN (`+list+`)`), args...)
	return o.QueryAll(ctx, o.Reader, sqlstore.ScanCallState, query, args...)
}

func (o operatorStore) Lock(ctx context.Context, tx *guard.Tx, id string) (*backend.CallState, error) {
	return sqlstore.ScanCallState(o.QueryRow(ctx, tx.SQL, o.Expand(`SELECT `+sqlstore.CallStateColumns+` FROM dedupe_outbox WHERE id = $1 FOR UPDATE`), id))
}
