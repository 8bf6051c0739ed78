// Package services tests dedupe with third-party routers and database libraries, and behind
// PgBouncer. The manual quotes these tests. It is a separate module, so that no other module
// requires those libraries.
//
// The benchmark that compares the relay with River requires the build tag river.
//
// sqlc generates pgxdb, sqldb and mysqldb. To regenerate them, run "sqlc generate" in this directory.
package services
