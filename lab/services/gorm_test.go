package services

import (
	"context"
	"errors"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	gormpostgres "gorm.io/driver/postgres"
	"gorm.io/gorm"
	"gorm.io/gorm/logger"

	"github.com/idemhttp/idem/dedupe"
)

// bindToRequestTx returns db bound to the request's transaction.
func bindToRequestTx(ctx context.Context, db *gorm.DB) *gorm.DB {
	tx := db.WithContext(ctx)
	tx.Statement.ConnPool = dedupe.TxFrom(ctx).Unguarded()
	return tx
}

type Order struct {
	ID   int64
	Item string
}

func TestGORM(t *testing.T) {
	store := newShopStore(t)
	db, err := gorm.Open(gormpostgres.New(gormpostgres.Config{Conn: store.DB()}))
	require.NoError(t, err)
	testGORM(t, store, db, listItems)
}

func testGORM(t *testing.T, store *dedupe.Store, db *gorm.DB, listItems func(*testing.T, *dedupe.Store) string) {
	db.Logger = logger.Discard

	writesByPath := map[string]func(db *gorm.DB) error{
		"/create": func(db *gorm.DB) error { return db.Create(&Order{Item: "created"}).Error },
		"/transaction": func(db *gorm.DB) error {
			_ = db.Transaction(func(tx *gorm.DB) error {
				return errors.Join(tx.Create(&Order{Item: "rolled-back"}).Error, io.EOF)
			})
			return db.Transaction(func(tx *gorm.DB) error { return tx.Create(&Order{Item: "nested"}).Error })
		},
		// Begin fails inside a transaction, so Create is a no-op, but Commit is still called on the
		// *sql.Tx.
		"/begin": func(db *gorm.DB) error {
			tx := db.Begin()
			tx.Create(&Order{Item: "lost"})
			tx.Commit()
			return nil
		},
		"/commit": func(db *gorm.DB) error {
			db.Create(&Order{Item: "early"})
			return db.Commit().Error
		},
	}
	s := startServer(t, authenticate(store.Middleware(accountID)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := writesByPath[r.URL.Path](bindToRequestTx(r.Context(), db)); err != nil {
			w.WriteHeader(http.StatusInternalServerError)
			return
		}
		w.WriteHeader(http.StatusCreated)
	}))))

	for range 2 {
		assert.Equal(t, http.StatusCreated, s.post("/create").status)
		assert.Equal(t, http.StatusCreated, s.post("/transaction").status)
		for _, path := range []string{"/begin", "/commit"} {
			r := s.post(path)
			assert.Equal(t, http.StatusInternalServerError, r.status, path)
			assert.False(t, r.isReplayed(), "the key of %s remains unused", path)
		}
	}
	assert.Equal(t, "created nested", listItems(t, store))
	var count int64
	require.NoError(t, db.Model(&Order{}).Count(&count).Error, "db itself is not bound")
	assert.EqualValues(t, 2, count)
}
