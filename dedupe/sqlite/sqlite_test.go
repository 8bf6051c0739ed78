package sqlite_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func openStore(t *testing.T, path string) *dedupe.Store {
	store, err := dedupe.Open(t.Context(), sqlite.File(path))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

func TestPathsAreTakenLiterally(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("these names and modes are not possible on Windows")
	}
	t.Chdir(t.TempDir())
	for _, name := range []string{"plain.db", "my shop.db", "a?mode=memory", "a#b.db", "100%41.db", "läden.db", "a:b&c.db"} {
		require.NoError(t, openStore(t, name).Close())
		info, err := os.Stat(name)
		require.NoError(t, err)
		assert.Positive(t, info.Size(), name)
		assert.Equal(t, os.FileMode(0o600), info.Mode(), name)
	}
}

func TestInvalidPathErrorsNameTheCause(t *testing.T) {
	dir := t.TempDir()
	textPath := filepath.Join(dir, "notes.txt")
	require.NoError(t, os.WriteFile(textPath, []byte("These notes are longer than a header, and not a database."), 0o600))
	missing := filepath.Join(dir, "missing", "a.db")
	for path, expectedText := range map[string]string{
		" ": "empty", ":memory:": "lose its keys", "file:a.db?mode=ro": "not a URI", "postgres://u:secret@127.0.0.1/db": "not a URI",
		dir: "is a directory", missing: missing, textPath: "not a database",
	} {
		_, err := dedupe.Open(t.Context(), sqlite.File(path))
		require.ErrorContains(t, err, expectedText)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func TestSettings(t *testing.T) {
	store := openStore(t, filepath.Join(t.TempDir(), "a.db"))
	for pragma, expected := range map[string]string{"journal_mode": "wal", "synchronous": "2", "foreign_keys": "1"} {
		var actual string
		require.NoError(t, store.DB().QueryRow("PRAGMA "+pragma).Scan(&actual))
		assert.Equal(t, expected, actual, pragma)
	}

	writeTx, err := store.DB().Begin()
	require.NoError(t, err)
	var version int
	require.NoError(t, store.ReadDB().QueryRow(`SELECT version FROM dedupe_schema`).Scan(&version), "readers do not wait")
	require.NoError(t, writeTx.Rollback())
	_, err = store.ReadDB().Exec(`DELETE FROM dedupe_schema`)
	assert.ErrorContains(t, err, "readonly")
}

func TestReleasedMigrationsNeverChange(t *testing.T) {
	assert.Equal(t, "06659d5b69f0de81b3db44212e06f826ee2f8e9d7f343c5b8e64336730aceb94", fmt.Sprintf("%x", sha256.Sum256([]byte(sqlite.Migrations()[0]))))
	assert.Equal(t, "4f261cb73277c2f01f58861c8246c8b4969c9bb4d1e57f6d0e8f46c66cc925e6", fmt.Sprintf("%x", sha256.Sum256([]byte(sqlite.Migrations()[1]))))
}
