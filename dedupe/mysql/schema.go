package mysql

import (
	"context"
	"database/sql/driver"
	"errors"
	"fmt"
	"strings"

	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

// lockSchema waits for up to a year. A named lock is server-wide, and its name has at most 64 characters.
const lockSchema = `SELECT GET_LOCK(CONCAT('dedupe_schema_', LEFT(SHA2(DATABASE(), 256), 32)), 31536000)`

// schema implements [backend.Schema] without transactional DDL.
type schema struct{ *sqlstore.Schema }

// Migrate runs the statements of each migration separately. The last stores its version, so
// an interrupted migration is repeated from its start.
func (s schema) Migrate(ctx context.Context) error {
	if version, err := s.ReadKnownVersion(ctx, s.Reader); err != nil || version == len(s.Migrations) {
		return err
	}
	session, err := s.Writer.Conn(ctx)
	if err != nil {
		return err
	}
	// Ending the session releases the lock, whatever has failed.
	defer session.Raw(func(raw any) error { //nolint:errcheck // ErrBadConn makes the pool discard it
		raw.(*guardedConn).xa.disconnect()
		return driver.ErrBadConn
	})
	var isLocked bool
	if err := session.QueryRowContext(ctx, lockSchema).Scan(&isLocked); err != nil || !isLocked {
		return errors.Join(errors.New("lock the schema: GET_LOCK failed"), err)
	}

	version, err := s.ReadKnownVersion(ctx, session)
	if err != nil {
		return err
	}
	for ; version < len(s.Migrations); version++ {
		for statement := range strings.SplitSeq(strings.TrimSpace(s.Migrations[version]), ";\n") {
			if _, err := session.ExecContext(ctx, statement); err != nil {
				return fmt.Errorf("migrate to schema version %d: %w", version+1, err)
			}
		}
	}
	return nil
}
