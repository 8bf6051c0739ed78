package mysql

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/idemhttp/idem/dedupe/internal/sqlstore"
)

// minPacketBytes holds the largest call, whose body and state have 1 MiB each.
const minPacketBytes = 4 << 20

// A server describes the server and the session that a pool connects to.
type server struct {
	isMariaDB    bool
	databaseName string
}

// inspectServer returns an error unless the server can commit a key atomically with a handler's writes.
func inspectServer(ctx context.Context, pool *sql.DB) (server, error) {
	variables, err := readVariables(ctx, pool)
	if err != nil {
		return server{}, fmt.Errorf("read the server's variables: %w", err)
	}
	if err := errors.Join(checkVersion(variables), checkSettings(variables)); err != nil {
		return server{}, err
	}
	var databaseName sql.Null[string]
	if err := pool.QueryRowContext(ctx, `SELECT DATABASE()`).Scan(&databaseName); err != nil {
		return server{}, err
	}
	if !databaseName.Valid {
		return server{}, errors.New(`no database is selected: put its name after the "/" of the URL`)
	}
	return server{variables.isMariaDB(), databaseName.V}, checkEngines(ctx, pool)
}

// variables maps the names of system variables to their values in the session. It omits those that the server lacks.
type variables map[string]string

func (v variables) isMariaDB() bool { return strings.Contains(v["version"], "MariaDB") }

func readVariables(ctx context.Context, pool *sql.DB) (variables, error) {
	values := make(variables)
	_, err := new(sqlstore.DB).QueryAll(ctx, pool, func(row sqlstore.Scanner) (name string, err error) {
		var value string
		err = row.Scan(&name, &value)
		values[name] = value
		return name, err
	}, `SHOW VARIABLES WHERE Variable_name IN ('version', 'version_comment', 'autocommit', 'binlog_format', 'completion_type',
		'default_storage_engine', 'log_bin', 'max_allowed_packet', 'sql_mode', 'sql_safe_updates', 'transaction_isolation', 'tx_isolation', 'wsrep_on')`)
	return values, err
}

func checkVersion(v variables) error {
	// These speak the protocol, but lack InnoDB's locks or XA transactions.
	for _, product := range []string{"TiDB", "Vitess", "OceanBase", "SingleStore"} {
		if strings.Contains(v["version"]+v["version_comment"], product) {
			return fmt.Errorf("the server is %s, and only MySQL and MariaDB are supported", product)
		}
	}
	product, minVersion := "MySQL", []int{8, 0, 13}
	if v.isMariaDB() {
		product, minVersion = "MariaDB", []int{10, 11, 0}
	}
	version := make([]int, 3)
	_, _ = fmt.Sscanf(v["version"], "%d.%d.%d", &version[0], &version[1], &version[2]) // a missing number is 0
	if slices.Compare(version, minVersion) < 0 {
		return fmt.Errorf("the server has version %q, and %s %d.%d.%d or later is required", v["version"], product, minVersion[0], minVersion[1], minVersion[2])
	}
	return nil
}

func checkSettings(v variables) (err error) {
	rejectIf := func(isUnsupported bool, name, reason string) {
		if isUnsupported {
			err = errors.Join(err, fmt.Errorf("%s is %s: %s", name, v[name], reason))
		}
	}
	rejectIf(v["wsrep_on"] == "ON", "wsrep_on", "the nodes of a Galera cluster do not share locks, and do not support XA transactions")
	rejectIf(v["autocommit"] == "OFF", "autocommit", "pooled connections would stay inside transactions; add autocommit=1 to the URL")
	rejectIf(v["completion_type"] == "CHAIN", "completion_type", "pooled connections would stay inside transactions; add completion_type=0 to the URL")
	rejectIf(v["sql_safe_updates"] == "ON", "sql_safe_updates", "the server may reject the deletion of delivered calls and expired keys; add sql_safe_updates=0 to the URL")
	rejectIf(v["log_bin"] == "ON" && v["binlog_format"] == "STATEMENT", "binlog_format", "writes at READ COMMITTED require ROW or MIXED")
	rejectIf(!strings.EqualFold(v["default_storage_engine"], "InnoDB"), "default_storage_engine",
		"a new table must be able to roll back; add default_storage_engine=InnoDB to the URL")
	for _, name := range []string{"transaction_isolation", "tx_isolation"} {
		rejectIf(v[name] == "READ-UNCOMMITTED", name, "a response could be replayed before it has committed")
	}
	rejectIf(strings.Contains(v["sql_mode"], "EMPTY_STRING_IS_NULL"), "sql_mode", "EMPTY_STRING_IS_NULL changes stored values")
	packetBytes, _ := strconv.Atoi(v["max_allowed_packet"])
	rejectIf(packetBytes < minPacketBytes, "max_allowed_packet", "the largest outbox call requires "+strconv.Itoa(minPacketBytes))
	return err
}

// checkEngines rejects any table of the database that is not in InnoDB, since a handler may write to it.
func checkEngines(ctx context.Context, pool *sql.DB) error {
	var name, engine string
	err := pool.QueryRowContext(ctx, `SELECT table_name, engine FROM information_schema.tables
		WHERE table_schema = DATABASE() AND engine <> 'InnoDB' ORDER BY table_name LIMIT 1`).Scan(&name, &engine)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return nil
	case err != nil:
		return fmt.Errorf("read the storage engines: %w", err)
	}
	return fmt.Errorf("the table %q has the storage engine %s, so a write to it may survive a rollback: convert it with ALTER TABLE ... ENGINE = InnoDB", name, engine)
}
