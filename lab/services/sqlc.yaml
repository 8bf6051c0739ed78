version: "2"
sql:
  - engine: postgresql
    schema: schema.sql
    queries: queries.sql
    gen:
      go: {package: pgxdb, out: pgxdb, sql_package: pgx/v5}
  - engine: postgresql
    schema: schema.sql
    queries: queries.sql
    gen:
      go: {package: sqldb, out: sqldb}
  - engine: mysql
    schema: mysql_schema.sql
    queries: mysql_queries.sql
    gen:
      go: {package: mysqldb, out: mysqldb}
