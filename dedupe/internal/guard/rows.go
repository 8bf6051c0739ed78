package guard

import (
	"database/sql/driver"
	"io"
	"reflect"
)

// observeRows returns rows that report each of their errors to s.
func observeRows(rows driver.Rows, s *session) driver.Rows {
	observed := observedRows{rows, s}
	if scanner, ok := rows.(driver.RowsColumnScanner); ok {
		return observedScanner{observed, scanner}
	}
	return observed
}

// observedRows implements the optional interfaces of [driver.Rows]. Where the
// driver lacks one, it returns the default of database/sql.
type observedRows struct {
	driver.Rows
	session *session
}

func (r observedRows) Next(dest []driver.Value) error { return r.observeAdvance(r.Rows.Next(dest)) }

func (r observedRows) Close() error { return r.session.observe(r.Rows.Close()) }

func (r observedRows) observeAdvance(err error) error {
	if err == io.EOF { //nolint:errorlint // database/sql treats a wrapped EOF as a failure
		return err
	}
	return r.session.observe(err)
}

func (r observedRows) HasNextResultSet() bool {
	sets, ok := r.Rows.(driver.RowsNextResultSet)
	return ok && sets.HasNextResultSet()
}

func (r observedRows) NextResultSet() error {
	if sets, ok := r.Rows.(driver.RowsNextResultSet); ok {
		return r.observeAdvance(sets.NextResultSet())
	}
	return io.EOF
}

func (r observedRows) ColumnTypeScanType(index int) reflect.Type {
	if typed, ok := r.Rows.(driver.RowsColumnTypeScanType); ok {
		return typed.ColumnTypeScanType(index)
	}
	return reflect.TypeFor[any]()
}

func (r observedRows) ColumnTypeDatabaseTypeName(index int) string {
	if typed, ok := r.Rows.(driver.RowsColumnTypeDatabaseTypeName); ok {
		return typed.ColumnTypeDatabaseTypeName(index)
	}
	return ""
}

func (r observedRows) ColumnTypeLength(index int) (length int64, ok bool) {
	if typed, ok := r.Rows.(driver.RowsColumnTypeLength); ok {
		return typed.ColumnTypeLength(index)
	}
	return 0, false
}

func (r observedRows) ColumnTypeNullable(index int) (nullable, ok bool) {
	if typed, ok := r.Rows.(driver.RowsColumnTypeNullable); ok {
		return typed.ColumnTypeNullable(index)
	}
	return false, false
}

func (r observedRows) ColumnTypePrecisionScale(index int) (precision, scale int64, ok bool) {
	if typed, ok := r.Rows.(driver.RowsColumnTypePrecisionScale); ok {
		return typed.ColumnTypePrecisionScale(index)
	}
	return 0, 0, false
}

// observedScanner is observedRows for a [driver.RowsColumnScanner].
type observedScanner struct {
	observedRows
	scanner driver.RowsColumnScanner
}

func (r observedScanner) NextRow() error { return r.observeAdvance(r.scanner.NextRow()) }

func (r observedScanner) ScanColumn(scanCtx driver.ScanContext, index int, dest any) error {
	return r.session.observe(r.scanner.ScanColumn(scanCtx, index, dest))
}
