package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/mysql"
	"github.com/idemhttp/idem/dedupe/postgres"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

var (
	// mysqlPattern matches a MySQL URL, or a data source name with a tcp or unix address.
	mysqlPattern = regexp.MustCompile(`(?i)^(mysql|mariadb)://|(^|@)(tcp[46]?|unix)\([^)]*\)/`)

	keywordValuePattern = regexp.MustCompile(`^\w+\s*=`)

	// misplacedAtSignPattern matches a URL with an "@" that does not end the user information.
	// Part of its password would be parsed as the host or database, which errors contain.
	misplacedAtSignPattern = regexp.MustCompile(`^\w+://.*[/?#@].*@`)

	// misplacedPasswordPattern matches a URL with a password parameter before the "?" that starts its query.
	misplacedPasswordPattern = regexp.MustCompile(`(?i)^\w+://[^?]*[&;\s]\w*password=[^@]*$`)
)

// openStore opens an existing database without migrating it. Its errors never
// contain location, which may include a password even if it is not a valid URL.
func openStore(ctx context.Context, location string, logOutput io.Writer) (*dedupe.Store, error) {
	var database dedupe.Database
	switch {
	case misplacedAtSignPattern.MatchString(location):
		return nil, errors.New(`the database URL is ambiguous: percent-encode each "@", "/", "?" and "#" in its password, and each "@" after its host`)
	case misplacedPasswordPattern.MatchString(location):
		return nil, errors.New(`the database URL has a password parameter outside its query: put "?" before the first parameter`)
	case mysqlPattern.MatchString(location):
		database = mysql.URL(location)
	case strings.Contains(location, "://"), keywordValuePattern.MatchString(location):
		database = postgres.URL(location)
	default:
		if err := checkSQLiteFile(ctx, location); err != nil {
			return nil, fmt.Errorf("open the SQLite file: %w", err)
		}
		database = sqlite.File(location)
	}
	store, err := dedupe.Open(ctx, database, dedupe.WithoutMigration(), dedupe.WithLogger(slog.New(slog.NewTextHandler(logOutput, nil))))
	if _, isParseError := errors.AsType[*pgconn.ParseConfigError](err); isParseError {
		// pgx cannot reliably redact a string that it cannot parse.
		return nil, errors.New("the PostgreSQL URL is malformed, or has an invalid parameter or an unreadable certificate file")
	}
	return store, err
}

// checkSQLiteFile returns an error unless path is a database with dedupe's tables.
// [sqlite.File] would create a missing file, and switch an unrelated one to WAL mode.
func checkSQLiteFile(ctx context.Context, path string) error {
	info, err := os.Stat(path)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return pathErr.Err
	}
	if !info.Mode().IsRegular() {
		return errors.New("the path is not a regular file")
	}
	absolutePath, err := filepath.Abs(path)
	if err != nil {
		return err
	}
	uri := url.URL{
		Scheme:   "file",
		Path:     "/" + strings.TrimPrefix(filepath.ToSlash(absolutePath), "/"),
		RawQuery: "mode=rw&_pragma=busy_timeout(10000)&_pragma=query_only(1)", // mode=ro would leave WAL files behind
	}
	db, err := sql.Open("sqlite", uri.String())
	if err != nil {
		return err
	}
	defer db.Close()
	var hasSchema bool
	err = db.QueryRowContext(ctx, `SELECT EXISTS (SELECT 1 FROM sqlite_schema WHERE name = 'dedupe_schema')`).Scan(&hasSchema)
	if err == nil && !hasSchema {
		return errors.New("the database has no dedupe tables")
	}
	return err
}
