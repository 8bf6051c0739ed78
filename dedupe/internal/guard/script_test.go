package guard

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	safeStatements = []string{
		"ROLLBACK TO SAVEPOINT mine",
		"rollback work to mine",
		"-- ; commit\nSELECT 1",
		"/* a /* nested */ ; commit */ SELECT CASE WHEN a THEN b END",
		"SELECT 'it''s; commit', \"a;end\"",
		`SELECT E'\'; commit', e'a''\'; commit'`,
		`SELECT '\', $1, a$b$c`,
		"CREATE TEMP TRIGGER t AFTER INSERT ON a BEGIN DELETE FROM b; SELECT CASE WHEN a THEN b END; END",
		"CREATE TRIGGER t AFTER INSERT ON a EXECUTE FUNCTION f()",
		"CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; END",
		"CREATE PROCEDURE f() BEGIN ATOMIC END",
		"CREATE TABLE periods (begin int)",
		"DO $$ BEGIN NULL; END; $$",
		"DO $x$ BEGIN SELECT $$; commit$$; END; $x$",
		"SELECT E'a' -- b\n\t'\\'; commit'",
		"SELECT E'a' '\\', E'a' /**/\n'\\'",
		"CREATE VIEW v AS SELECT begin atomic FROM periods",
		"CREATE TRIGGER t AFTER UPDATE OF begin ON a EXECUTE PROCEDURE f()",
		"CREATE FUNCTION f(begin atomic) RETURNS begin.atomic RETURN 1",
		"CREATE OR REPLACE FUNCTION f(begin int) RETURNS int BEGIN ATOMIC (SELECT 1); END",
		"PREPARE transaction AS SELECT 1",
		"",
	}
	txEndingStatements = []string{
		"COMMIT", "commit and chain", "\tEnd Work", "ABORT", "ROLLBACK", "rollback/* to */and chain", "BEGIN IMMEDIATE",
		"START TRANSACTION", "PREPARE TRANSACTION 'x'", "PREPARE TRANSACTION U&'x'", "/**/COMMIT", "--\rCOMMIT",
	}
)

func TestScriptEndsItsTransactionIfAnyStatementDoes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		script, ends := make([]string, 1+random.IntN(4)), false
		for i := range script {
			script[i] = safeStatements[random.IntN(len(safeStatements))]
			if random.IntN(6) == 0 {
				script[i], ends = txEndingStatements[random.IntN(len(txEndingStatements))], true
			}
		}
		text := strings.Join(script, ";")
		require.Equal(t, ends, endsTx(text, StandardStrings), text)
	}
}

func FuzzEndsTx(f *testing.F) {
	for _, seed := range append(safeStatements, "'", "$a$", "/*/", `e'\`, "$") {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, script string) {
		assert.Equal(t, endsTx(script, UnknownStrings), endsTx("SELECT 1;"+script, UnknownStrings))
	})
}

func TestEndsTxInMySQL(t *testing.T) {
	for script, expected := range map[string]bool{
		`SELECT 'it\'s; commit', "a\"; commit"`: false,
		"SELECT `; commit` # ; commit":          false,
		`SELECT '\\'; COMMIT`:                   true,
		`SELECT 1--1; COMMIT`:                   true,
		`/* /* */ COMMIT`:                       true,
		`/*!50000 COMMIT */`:                    true,
		`SELECT $a$; XA END 'a'`:                true,
		`SELECT '\`:                             false,
	} {
		assert.Equal(t, expected, endsTx(script, MySQLSyntax), script)
	}
}
