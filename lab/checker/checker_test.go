package checker

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idemhttp/idem/lab/internal/ledgerproc"
)

const token = "a-private-token"

// programTemplate is a program that creates one charge with the contract that idemcheck prints. The
// ledger rejects the request unless that contract adds an idempotency key.
const programTemplate = `package main

import (
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/idemhttp/idem"
	"github.com/idemhttp/idem/keys"
)

func main() {
	%s
	req, _ := http.NewRequest("POST", %q, strings.NewReader(%q))
	req.Header.Set("Authorization", %q)
	fmt.Print(idem.Inspect(client.Do(req)).Outcome == idem.Applied)
}
`

func runCommand(t *testing.T, name string, args ...string) []byte {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Stderr = t.Output()
	out, err := cmd.Output()
	require.NoError(t, err, "%s", out)
	return out
}

func TestLedgerHonorsKeys(t *testing.T) {
	dir := t.TempDir()
	ledger := ledgerproc.Build(t).Start(t, filepath.Join(dir, "ledger.db"))
	idemcheck := filepath.Join(dir, "idemcheck.exe") // Windows requires the suffix
	runCommand(t, "go", "build", "-o", idemcheck, "github.com/idemhttp/idem/cmd/idemcheck")

	out := runCommand(t, idemcheck, "-X", "POST", "-H", "Authorization: Bearer "+token,
		"-d", `{"amount": 42}`, "--other-data", `{"amount": 43}`, ledger.ChargesURL(), "--yes", "--json")
	var report struct{ Verdict, Contract string }
	require.NoError(t, json.Unmarshal(out, &report))
	assert.Equal(t, "honoured", report.Verdict)
	assert.Contains(t, report.Contract, "Retention: 24 * time.Hour")
	assert.NotContains(t, string(out), token)
	assert.Len(t, ledger.Charges(token), 8, "the write count that idemcheck documents")

	sourcePath := filepath.Join(dir, "main.go")
	generatedSource := fmt.Appendf(nil, programTemplate, report.Contract, ledger.ChargesURL(), `{"amount": 44}`, "Bearer "+token)
	require.NoError(t, os.WriteFile(sourcePath, generatedSource, 0o600))
	assert.Equal(t, "true", string(runCommand(t, "go", "run", sourcePath)))
	assert.Len(t, ledger.Charges(token), 9)
}
