package mysql

import (
	"context"
	"slices"
	"strings"

	"github.com/idemhttp/idem/dedupe/internal/guard"
	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

// maxListLength is below the length at which MariaDB converts an IN list to a join, which may lock other rows.
const maxListLength = 250

// deleteByIDs deletes the rows of table with ids. It uses a join, which looks up each id. For an IN list
// the optimizer may scan a small table despite FORCE INDEX, and a scan waits for every locked row.
func deleteByIDs[ID string | []byte](ctx context.Context, db *sqlstore.DB, tx *guard.Tx, table string, ids []ID) error {
	for chunk := range slices.Chunk(ids, maxListLength) {
		list, args := sqlstore.AppendParameters(nil, chunk)
		selectIDs := `SELECT CAST(` + strings.ReplaceAll(list, ", ", ` AS BINARY) AS id UNION ALL SELECT CAST(`) + ` AS BINARY) AS id`
		err := db.Exec(ctx, tx, `DELETE target FROM (`+selectIDs+`) AS ids
			STRAIGHT_JOIN `+table+` AS target FORCE INDEX (PRIMARY) ON target.id = ids.id`, args...)
		if err != nil {
			return err
		}
	}
	return nil
}

// updateCalls applies assignments, which have the parameters args, to the calls with ids.
// At read committed, an UPDATE does not wait for a locked row that it does not match.
func (o outboxStore) updateCalls(ctx context.Context, tx *guard.Tx, ids []string, assignments string, args ...any) error {
	for chunk := range slices.Chunk(ids, maxListLength) {
		list, args := sqlstore.AppendParameters(slices.Clip(args), chunk)
		if err := o.Exec(ctx, tx, `UPDATE dedupe_outbox FORCE INDEX (PRIMARY) SET `+assignments+` WHERE id IN (`+list+`)`, args...); err != nil {
			return err
		}
	}
	return nil
}

// selectCalls reads columns of the calls with ids. suffix follows the condition on id, and has the parameters args.
func (o outboxStore) selectCalls[T any](ctx context.Context, tx *guard.Tx, ids []string,
	scan func(sqlstore.Scanner) (T, error), columns, suffix string, args ...any,
) (all []T, err error) {
	for chunk := range slices.Chunk(ids, maxListLength) {
		list, args := sqlstore.AppendParameters(slices.Clip(args), chunk)
		rows, err := o.QueryAll(ctx, tx.SQL, scan, `SELECT `+columns+` FROM dedupe_outbox FORCE INDEX (PRIMARY) WHERE id IN (`+list+`)`+suffix, args...)
		if err != nil {
			return nil, err
		}
		all = append(all, rows...)
	}
	return all, nil
}
