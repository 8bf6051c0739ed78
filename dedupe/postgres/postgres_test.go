package postgres

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEquivalentURLFormats(t *testing.T) {
	for _, url := range []string{
		"postgres://u:Pass@127.0.0.1:1/Shop",
		"postgresql://u:Pass@127.0.0.1:1/Shop",
		" PostgreSQL://u:Pass@127.0.0.1:1/Shop\n",
		"host=127.0.0.1 port=1 user=u password=Pass dbname=Shop application_name=http://x",
	} {
		c, err := parseURL(url)
		require.NoError(t, err, url)
		assert.Equal(t, "u Pass 127.0.0.1 1 Shop", strings.TrimSpace(fmt.Sprintln(c.User, c.Password, c.Host, c.Port, c.Database)))
	}
}

func TestInvalidURLErrorsNameTheCause(t *testing.T) {
	for url, expectedText := range map[string]string{
		" ": "empty", "mysql://u:secret@127.0.0.1/db": "does not start with", "postgres://u:secret@127.0.0.1:x/db": "port",
	} {
		_, err := parseURL(url)
		require.ErrorContains(t, err, expectedText)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func TestReleasedMigrationsNeverChange(t *testing.T) {
	assert.Equal(t, "b3b89785bf07c0059aa3e7bba44d65d409ac13fd7bc12484803e2dc3a75e10f9", fmt.Sprintf("%x", sha256.Sum256([]byte(Migrations()[0]))))
	assert.Equal(t, "678e7178fe6d7a797839dedc7b9bfd54383d8de9ea826ee957575a5e1d5e5790", fmt.Sprintf("%x", sha256.Sum256([]byte(Migrations()[1]))))
}
