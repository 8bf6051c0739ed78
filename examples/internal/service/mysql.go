package service

import (
	"context"
	"errors"
	"regexp"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
)

var (
	mysqlURLPattern  = regexp.MustCompile(`(?i)^\s*(mysql|mariadb)://`)
	parameterPattern = regexp.MustCompile(`\$\d+`)
)

// A PortableStore is a store on any of the three databases.
type PortableStore struct {
	*dedupe.Store
	isMySQL bool
}

// OpenPortableStore is [OpenStore], but also accepts a mysql:// URL. MySQL cannot run DDL in a
// transaction, so mysqlSchema is one statement that can be repeated.
func OpenPortableStore(ctx context.Context, db, name, schema, mysqlSchema string) (PortableStore, error) {
	if !mysqlURLPattern.MatchString(db) {
		store, err := OpenStore(ctx, db, name, schema)
		return PortableStore{Store: store}, err
	}
	store, err := dedupe.Open(ctx, mysql.URL(db))
	if err != nil {
		return PortableStore{}, err
	}
	if _, err := store.DB().ExecContext(ctx, mysqlSchema); err != nil {
		return PortableStore{}, errors.Join(err, store.Close())
	}
	return PortableStore{store, true}, nil
}

// Rebind returns query with the database's placeholders. query must use $1, $2, ... once each, in order.
func (s PortableStore) Rebind(query string) string {
	if s.isMySQL {
		return parameterPattern.ReplaceAllString(query, "?")
	}
	return query
}
