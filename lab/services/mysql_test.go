package services

import (
	"database/sql"
	_ "embed"
	"errors"
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	gormmysql "gorm.io/driver/mysql"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/mysqltest"
	"github.com/idemhttp/idem/lab/services/mysqldb"
)

//go:embed mysql_schema.sql
var mysqlSchema string

func openMySQLShopStore(t *testing.T, db dedupe.Database) *dedupe.Store {
	store, err := dedupe.Open(t.Context(), db)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	_, err = store.DB().Exec(mysqlSchema)
	require.NoError(t, err)
	return store
}

func listMySQLItems(t *testing.T, store *dedupe.Store) (list string) {
	require.NoError(t, store.DB().QueryRow(`SELECT COALESCE(GROUP_CONCAT(item ORDER BY id SEPARATOR ' '), '') FROM orders`).Scan(&list))
	return list
}

func TestGORMOnMySQL(t *testing.T) {
	store := openMySQLShopStore(t, mysql.URL(mysqltest.URL(t)+"?parseTime=true"))
	db, err := gorm.Open(gormmysql.New(gormmysql.Config{Conn: store.DB()}))
	require.NoError(t, err)
	testGORM(t, store, db, listMySQLItems)
}

func TestGORMTranslatesMySQLErrors(t *testing.T) {
	store := openMySQLShopStore(t, mysql.URL(mysqltest.URL(t)))
	db, err := gorm.Open(gormmysql.New(gormmysql.Config{Conn: store.DB()}), &gorm.Config{TranslateError: true, Logger: logger.Discard})
	require.NoError(t, err)
	s := startServer(t, authenticate(store.Middleware(accountID)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		err := bindToRequestTx(r.Context(), db).Transaction(func(tx *gorm.DB) error { return tx.Create(&Order{Item: "tea"}).Error })
		switch {
		case errors.Is(err, gorm.ErrDuplicatedKey):
			w.WriteHeader(http.StatusOK)
		case assert.NoError(t, err):
			w.WriteHeader(http.StatusCreated)
		}
	}))))
	assert.Equal(t, http.StatusCreated, s.post("/first").status)
	assert.Equal(t, http.StatusOK, s.post("/second").status)
	assert.Equal(t, "tea", listMySQLItems(t, store))
}

func TestSqlcOnMySQL(t *testing.T) {
	pool, err := sql.Open("mysql", mysqltest.DSN(t))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, pool.Close()) })
	store := openMySQLShopStore(t, mysql.Pool(pool))
	s := startServer(t, authenticate(store.Middleware(accountID)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, item := r.Context(), r.URL.Path[1:]
		id, err := mysqldb.New(dedupe.TxFrom(ctx).Unguarded()).CreateOrder(ctx, item)
		assert.NoError(t, err)
		if item == "declined" {
			w.WriteHeader(http.StatusPaymentRequired)
		}
		fmt.Fprint(w, id)
	}))))
	first, repeated := s.post("/tea"), s.post("/tea")
	assert.Equal(t, "1", first.body)
	assert.True(t, repeated.isReplayed())
	assert.Equal(t, first.body, repeated.body)
	assert.Equal(t, http.StatusPaymentRequired, s.post("/declined").status)
	assert.Equal(t, "tea", listMySQLItems(t, store))
}
